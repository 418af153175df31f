"""Our models in MLServer's workers, reached over sockets of our own.

MLServer's queues to its workers are shared by all models, cannot withdraw a request,
and cost more than a small model's inference.
"""

import asyncio
import multiprocessing
import socket
import weakref
from typing import Any

from mlserver import MLModel
from mlserver.errors import MLServerError
from mlserver.parallel.errors import WorkerError
from mlserver.parallel.messages import ModelRequestMessage
from mlserver.parallel.model import ParallelModel
from mlserver.parallel.pool import InferencePool
from mlserver.parallel.worker import Worker

from ..core.logs import logger
from ..core.resources import available_cpus
from ..model_store.failures import LoadFailure
from ..serving.remote.client import RemoteBackend
from .adapter import ServedModel, has_own_predict
from .patching import around

# How long MLServer gets to notice by itself that a worker has died.
_NOTICE_SECONDS = 2
_proxies = weakref.WeakSet["Proxy"]()
_revivals: set[asyncio.Task[None]] = set()


def in_worker() -> bool:
    return isinstance(multiprocessing.current_process(), Worker)


def cpu_share() -> int:
    process = multiprocessing.current_process()
    workers = process._settings.parallel_workers if isinstance(process, Worker) else 1
    return max(1, available_cpus() // workers)


class Proxy(ServedModel, ParallelModel):
    """Stands in the main process for a model that is loaded in each worker."""

    def __init__(self, model: MLModel, pool: InferencePool) -> None:
        ParallelModel.__init__(self, model, pool._dispatcher)
        self.pool = pool
        self._remote = RemoteBackend(self._revive_soon)

    async def load(self) -> bool:
        _proxies.add(self)
        for worker in list(self.pool._workers.values()):
            await self.connect(worker)
        self.backend = self._remote
        self.open_handle()
        return True

    async def unload(self) -> bool:
        _proxies.discard(self)
        await self.close_handle()
        self._remote.close()
        return True

    async def connect(self, worker: Worker) -> None:
        if self._remote.reaches(worker.pid):
            return
        near, far = socket.socketpair()
        with far:
            message = ModelRequestMessage(
                model_name=self.name,
                model_version=self.version,
                method_name="_accept",
                method_args=[far],
            )
            worker.send_request(message)
            responses = self.pool._dispatcher._async_responses
            response: Any = await responses.schedule_and_wait(message, worker)
        await self._remote.add(worker.pid, near, response.return_value)

    def _revive_soon(self, pid: Any) -> None:
        """Of several workers that die together, MLServer hears of only one."""

        async def revive() -> None:
            await asyncio.sleep(_NOTICE_SECONDS)
            worker = self.pool._workers.get(pid)
            if self in _proxies and worker and not worker.is_alive():
                await self.pool.on_worker_stop(pid, worker.exitcode or 1)

        task = asyncio.create_task(revive())
        _revivals.add(task)
        task.add_done_callback(_revivals.discard)


def install() -> None:
    around(InferencePool, "load_model")(_load_model)
    around(InferencePool, "_start_worker")(_start_worker)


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
    worker = next(w for pid, w in pool._workers.items() if pid not in before)
    try:
        await starting
    except MLServerError as error:
        # One model's files have gone bad since. That must not keep the others down.
        logger.error("the new worker cannot load a model: %s", error)
        while pool._dispatcher._async_responses._workers_map[worker.pid or 0]:
            await asyncio.sleep(0.1)
        pool._dispatcher.on_worker_ready(worker)
    for proxy in [proxy for proxy in _proxies if proxy.pool is pool]:
        try:
            await proxy.connect(worker)
        except MLServerError as error:
            logger.error("model %r is not in the new worker: %s", proxy.name, error)
    return worker
