"""Our part inside one of MLServer's workers."""

import asyncio
import contextlib
import functools
import multiprocessing
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from mlserver.errors import ModelNotFound
from mlserver.parallel.worker import Worker

from ..core.errors import LoadError
from ..core.messages import Backend
from ..core.processes import exit_after_parent
from ..core.resources import available_cpus
from ..engine.workspace import remove_workspaces
from ..serving.opening import opened
from ..serving.remote.server import RpcServer
from . import logs
from .adapter import ServedModel
from .patching import around

_serving: set[asyncio.Task[None]] = set()


@dataclass
class Connect:
    """Sent on a worker's queue, to have it serve a socket. It gets no reply.

    With a `model`, which is a name and a version, the worker serves the one that
    MLServer has loaded there. Otherwise the socket brings a recipe.
    """

    end: socket.socket | None = None
    model: tuple[str, str | None] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling this may be the first that the worker sees of us.
        install()
        vars(self).update(state)


def in_worker() -> bool:
    return isinstance(multiprocessing.current_process(), Worker)


def cpu_share() -> int:
    process = multiprocessing.current_process()
    workers = process._settings.parallel_workers if isinstance(process, Worker) else 1
    return max(1, available_cpus() // workers)


@functools.cache
def install() -> None:
    parent = multiprocessing.parent_process()
    if not (in_worker() and parent and parent.pid):
        return
    logs.install()
    # The workers ignore SIGTERM, and would wait for ever for a server that was killed.
    exit_after_parent(parent.pid, remove_workspaces)

    @around(Worker, "_process_request")
    async def process_request(original: Any, worker: Worker, request: Any) -> Any:
        if not isinstance(request, Connect):
            return await original(worker, request)
        if request.end:
            model = request.model
            server = RpcServer((lambda _: _loaded(worker, *model)) if model else opened)
            _serving.add(task := asyncio.create_task(server.serve(request.end)))
            task.add_done_callback(_serving.discard)
        return None

    @around(Worker, "_handle_response")
    def handle_response(original: Any, worker: Worker, task: asyncio.Task[Any]) -> None:
        if task.result() is not None:
            original(worker, task)


@contextlib.asynccontextmanager
async def _loaded(
    worker: Worker, name: str, version: str | None
) -> AsyncIterator[Backend]:
    try:
        model = await worker._model_registry.get_model(name, version)
    except ModelNotFound:
        model = None
    if not isinstance(model, ServedModel):
        raise LoadError("a worker could not load it. The log says why")
    async with model.lend_backend() as backend:
        yield backend
