"""Keeps our models out of MLServer's workers, and mends what those get wrong.

MLServer's queues to its workers are shared by all models, cannot withdraw a request,
and cost more than a small model's inference. So a worker gets a model of ours only if
that has its own `predict` or its own environment.
"""

import asyncio
import functools
import multiprocessing
from typing import Any

from mlserver import MLModel, ModelSettings
from mlserver.parallel.errors import WorkerError
from mlserver.parallel.pool import InferencePool
from mlserver.parallel.worker import Worker
from mlserver.server import MLServer

from ..core.processes import exit_after_parent
from ..core.resources import available_cpus
from ..engine.workspace import remove_workspaces
from ..model_store.failures import LoadFailure
from . import logs
from .patching import around

# The running server's `parallel_workers`.
_count = 0


class _Greeting:
    """Unpickling it installs our part in a worker, and gives None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _enter_worker, ()


def worker_count(settings: ModelSettings) -> int:
    """How many workers MLServer would give the model. In a worker, this is 0."""
    return 0 if settings.parallel_workers == 0 else _count


def cpu_share() -> int:
    process = multiprocessing.current_process()
    workers = process._settings.parallel_workers if isinstance(process, Worker) else 1
    return max(1, available_cpus() // workers)


def install() -> None:
    _enter_worker()

    @around(InferencePool, "load_model")
    async def load_model(original: Any, pool: InferencePool, model: MLModel) -> Any:
        try:
            return await original(pool, model)
        except WorkerError as error:
            _, is_ours, message = str(error).partition(f".{LoadFailure.__name__}: ")
            raise LoadFailure(message) if is_ours else error from None


def attach(server: MLServer) -> None:
    global _count
    if (pools := server._inference_pool_registry) is None:
        return
    _count = server._settings.parallel_workers

    @around(pools, "_should_load_model")
    def should_load_model(original: Any, settings: ModelSettings) -> bool:
        """The original warns of the key, which our constructor may have set."""
        return settings.parallel_workers != 0 and original(settings)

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

    @around(pools._default_pool, "_start_worker")
    async def start_worker(original: Any) -> Any:
        worker = await original()
        worker.send_request(_Greeting())
        return worker

    greeting: Any = _Greeting()
    for worker in pools._default_pool._workers.values():
        worker.send_request(greeting)


@functools.cache
def _enter_worker() -> None:
    parent = multiprocessing.parent_process()
    if not (isinstance(multiprocessing.current_process(), Worker) and parent):
        return
    logs.install()
    # The workers ignore SIGTERM, and would wait for ever for a server that was killed.
    exit_after_parent(parent.pid or 0, remove_workspaces)

    @around(Worker, "_process_request")
    async def process_request(original: Any, worker: Worker, request: Any) -> Any:
        return request and await original(worker, request)

    @around(Worker, "_handle_response")
    def handle_response(original: Any, worker: Worker, task: asyncio.Task[Any]) -> None:
        if task.result() is not None:
            original(worker, task)
