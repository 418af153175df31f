"""The life of a model's own process."""

import asyncio
import functools
import logging
import os
import socket
import time
from collections.abc import Collection

from ...core.errors import RequestError
from ...core.messages import Backend
from ...core.processes import exit_after_parent
from ...core.runtime_tuning import tune_process
from ...engine.workspace import remove_workspaces
from ..opening import open_here
from ..spec import ModelSpec
from .channel import Kind
from .handover import Handover
from .log_relay import RelayHandler
from .server import RpcServer
from .watchdog import Watchdog


async def serve(
    end: socket.socket, handover: Handover, parent: int, start_seconds: float
) -> None:
    """Never returns. The server kills this process when it has no more use for it."""
    has_ended = False

    def end_process(blamed: Collection[int], error: RequestError) -> None:
        nonlocal has_ended
        has_ended = True
        server.channel.send_value(Kind.ENDING, 0, (blamed, error))
        server.channel.close(flush=True)

    async def watched(spec: ModelSpec) -> Backend:
        started = time.monotonic() - start_seconds
        backend = await open_here(spec)
        took = time.monotonic() - started
        server.on_call = Watchdog(server, spec, took, end_process).wake
        tune_process()
        exit_after_parent(parent, remove_workspaces)
        return backend

    server = RpcServer()
    loop = asyncio.get_running_loop()
    send = functools.partial(server.channel.send_value, Kind.LOG, 0)
    logging.root.addHandler(
        RelayHandler(functools.partial(loop.call_soon_threadsafe, send))
    )
    # The further front ends come this way.
    handover.listen(lambda _, other: server.join(other))
    await server.serve(end, watched)
    if has_ended:
        # The run must stop now, even if the server is too busy to kill us at once.
        os._exit(1)
    await asyncio.Event().wait()
