"""MLServer's workers as hosts of our models, reached over sockets of our own.

MLServer's queues to its workers are shared by all models, cannot withdraw a request,
and cost more than a small model's inference. It also has its workers load one model at
a time, each from the folder as it is by then. So a plain `OpenVINOModel` is loaded by
the main process, which verifies it once and sends the workers its recipe.
"""

import asyncio
import functools
import socket
import weakref
from collections.abc import Callable
from typing import Any

from mlserver import MLModel, MLServer, ModelSettings
from mlserver.errors import MLServerError
from mlserver.parallel.errors import WorkerError
from mlserver.parallel.model import ParallelModel
from mlserver.parallel.pool import InferencePool
from mlserver.parallel.registry import InferencePoolRegistry
from mlserver.parallel.worker import Worker

from ..core.logs import logger
from ..model_store.failures import LoadFailure, loading
from ..model_store.settings_files import names_our_runtime
from ..serving.remote.backend import RemoteBackend
from ..serving.remote.hosts import Host
from .adapter import ServedModel, has_own_predict
from .in_worker import Connect
from .patching import around

_POLL_SECONDS = 0.05
# New workers that are still loading the models which MLServer keeps in them.
_starting = weakref.WeakSet[Worker]()
# The pools of the running server, if it has workers.
_pools: InferencePoolRegistry | None = None


class WorkerHost:
    """A `Host` that takes one of a pool's workers which is not in `taken`."""

    is_own = False
    _worker: Worker | None = None

    def __init__(
        self,
        pool: InferencePool,
        taken: set[Worker | None],
        model: tuple[str, str | None] | None,
    ) -> None:
        self._pool, self._taken, self._model = pool, taken, model

    async def connect(self) -> socket.socket:
        while not (worker := self._free_worker()):
            await asyncio.sleep(_POLL_SECONDS)
        self._worker = worker
        self._taken.add(worker)
        near, far = socket.socketpair()
        # A thread pickles the message later, and the last reference closes the socket.
        message: Any = Connect(far, self._model)
        worker.send_request(message)
        return near

    def exit_code(self) -> int | None:
        return self._worker.exitcode if self._worker else 0

    def release(self) -> None:
        self._taken.discard(self._worker)

    def _free_worker(self) -> Worker | None:
        for worker in self._pool._workers.values():
            is_usable = worker.is_alive() and not (self._model and worker in _starting)
            if is_usable and worker not in self._taken:
                return worker
        return None


class Proxy(ServedModel, ParallelModel):
    """Stands in the main process for a model that MLServer has loaded in each worker.

    That is a subclass, whose own code has to run there, or a model with its own pool.
    """

    def __init__(self, model: MLModel, pool: InferencePool) -> None:
        ParallelModel.__init__(self, model, pool._dispatcher)
        self._hosts = _hosts_in(pool, (self.name, self.version))

    async def load(self) -> bool:
        with loading(self.name, self.version):
            await self.open_backend(RemoteBackend.open(self._hosts, self.name))
        self.open_handle()
        return True


def workers_for(settings: ModelSettings) -> list[Callable[[], Host]]:
    """A host for each worker in which a model that is loaded here should run."""
    if _pools and _is_plain(settings) and settings.parallel_workers != 0:
        return _hosts_in(_pools._default_pool, None)
    return []


def install() -> None:
    around(InferencePool, "load_model")(_load_model)
    around(InferencePool, "_start_worker")(_start_worker)


def attach(server: MLServer) -> None:
    global _pools
    if (pools := server._inference_pool_registry) is None:
        return
    _pools = pools

    @around(pools, "_should_load_model")
    def should_load_model(original: Any, settings: ModelSettings) -> bool:
        return original(settings) and not _is_plain(settings)

    @around(pools, "_handle_worker_stop")
    async def handle_worker_stop(*_: Any) -> None:
        """The original reaps any child, ours too, and only one of several."""
        await asyncio.gather(
            *(
                pool.on_worker_stop(pid, worker.exitcode)
                for pool in [pools._default_pool, *pools._pools.values()]
                for pid, worker in pool._workers.items()
                if worker.exitcode
            )
        )

    for worker in pools._default_pool._workers.values():
        _greet(worker)


def _is_plain(settings: ModelSettings) -> bool:
    parameters = settings.parameters
    has_own_pool = parameters and (
        parameters.environment_path
        or parameters.environment_tarball
        or parameters.inference_pool_gid
    )
    return names_our_runtime(settings.implementation_) and not has_own_pool


def _hosts_in(
    pool: InferencePool, model: tuple[str, str | None] | None
) -> list[Callable[[], Host]]:
    new_host = functools.partial(WorkerHost, pool, set(), model)
    return [new_host] * pool._settings.parallel_workers


def _greet(worker: Worker) -> None:
    """From then on, it ends with this process even if it holds no model of ours."""
    message: Any = Connect()
    worker.send_request(message)


async def _load_model(original: Any, pool: InferencePool, model: MLModel) -> Any:
    try:
        loaded = await original(pool, model)
    except WorkerError as error:
        _, is_ours, message = str(error).partition(f".{LoadFailure.__name__}: ")
        if is_ours:
            raise LoadFailure(message) from None
        raise
    return loaded if has_own_predict(model) else Proxy(model, pool)


async def _start_worker(original: Any, pool: InferencePool) -> Worker:
    before = set(pool._workers)
    starting = asyncio.create_task(original(pool))
    await asyncio.sleep(0)  # It spawns the worker before it first waits.
    worker = next(
        w
        for pid, w in pool._workers.items()
        if pid not in before and w not in _starting
    )
    _starting.add(worker)
    if _pools and pool is _pools._default_pool:
        _greet(worker)
    try:
        await starting
    except MLServerError as error:
        # One model's files have gone bad since. That must not keep the others down.
        logger.error("the new worker cannot load a model: %s", error)
        while pool._dispatcher._async_responses._workers_map[worker.pid or 0]:
            await asyncio.sleep(_POLL_SECONDS)
        pool._dispatcher.on_worker_ready(worker)
    _starting.discard(worker)
    return worker
