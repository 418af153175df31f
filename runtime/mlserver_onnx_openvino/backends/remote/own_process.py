"""Loads and serves one model, in a process of its own."""

import asyncio
import functools
import logging
import os
import socket
import time
from collections.abc import Collection

from ...config.model_info import ModelInfo
from ...core.errors import LoadError, RequestError
from ...core.logs import logger
from ...core.processes import exit_after_parent
from ...core.runtime_tuning import tune_process
from ...engine.workspace import remove_workspaces
from ...ipc.handover import Handover
from ...ipc.log_relay import RelayHandler
from ..base import Backend
from ..opening import open_here
from ..spec import ModelSpec
from .server import ModelConnection, ModelServer
from .watchdog import Watchdog

# The statistics are checked at this interval. They are sent when they have changed, and
# also after this many checks, to show that the process is alive.
_CHECK_SECONDS = 0.2
_CHECKS_PER_HEARTBEAT = 5


async def serve(
    end: socket.socket, handover: Handover, parent: int, import_seconds: float
) -> None:
    """Never returns. The server kills this process when it no longer needs it."""
    server = ModelServer()
    supervisor = _SupervisorConnection(server, parent, import_seconds)
    loop = asyncio.get_running_loop()
    send_log = functools.partial(
        loop.call_soon_threadsafe, supervisor.peer.notify, "on_log"
    )
    logging.root.addHandler(RelayHandler(send_log))
    # The other front ends get their connections through the supervisor.
    handover.listen(lambda _, other: server.accept(other))
    server.accept(end, supervisor)
    await supervisor.peer.closed.wait()
    if supervisor.is_exiting:
        # The run must stop now, even if the server is too busy to kill us at once.
        os._exit(1)
    await asyncio.Event().wait()


class _SupervisorConnection(ModelConnection):
    """The connection to the process that started this one, and has the model loaded."""

    def __init__(self, server: ModelServer, parent: int, import_seconds: float) -> None:
        super().__init__(server)
        self._parent = parent
        self._import_seconds = import_seconds
        self.is_exiting = False

    async def load(self, spec: ModelSpec) -> ModelInfo:
        started = time.monotonic()
        try:
            backend = await open_here(spec)
        except LoadError:
            raise
        except Exception as error:
            logger.exception("the load failed with an unexpected error")
            raise LoadError(repr(error)) from None
        load_seconds = self._import_seconds + time.monotonic() - started
        watchdog = Watchdog(self.server, spec, load_seconds, self._exit)
        self.server.on_request = watchdog.wake
        self.server.backends[0] = backend
        tune_process()
        exit_after_parent(self._parent, remove_workspaces)
        self._reporter = asyncio.create_task(self._report_statistics(backend))
        return backend.info

    def _exit(self, blamed_calls: Collection[int], error: RequestError) -> None:
        self.is_exiting = True
        self.peer.notify("on_exit", blamed_calls, error)
        self.peer.disconnect()

    async def _report_statistics(self, backend: Backend) -> None:
        last_sent = None
        checks = 0
        while True:
            statistics = backend.statistics()
            checks += 1
            if statistics != last_sent or checks >= _CHECKS_PER_HEARTBEAT:
                self.peer.notify("on_statistics", statistics)
                last_sent = statistics
                checks = 0
            await asyncio.sleep(_CHECK_SECONDS)
