"""Ends a start that cannot succeed, with one line that says why."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from mlserver import MLServer
from mlserver.parallel.utils import END_OF_QUEUE


def abort_start(server: MLServer, message: str) -> NoReturn:
    # The half-started servers would each log a traceback as they are cancelled.
    logging.disable()
    # The workers ignore SIGTERM, and Python would wait for them at exit. MLServer
    # would replace any whose death it noticed.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if registry := server._inference_pool_registry:
        # Python would also wait for the thread that reads each pool's responses.
        for pool in [registry._default_pool, *registry._pools.values()]:
            responses: Any = pool._responses
            responses.put(END_OF_QUEUE)
    for worker in multiprocessing.active_children():
        worker.kill()
    if getattr(getattr(server._rest_server, "_server", None), "started", False):
        # This may be a request's task, in which the server would catch the exception.
        asyncio.get_running_loop().call_soon(sys.exit, f"error: {message}")
        raise asyncio.CancelledError
    raise SystemExit(f"error: {message}")


@contextlib.contextmanager
def binding(server: MLServer, port_setting: str) -> Iterator[None]:
    """Aborts the start if the block fails to bind the port that the setting names."""
    try:
        yield
    except OSError as error:
        is_system_error = error.errno is not None and error.errno > 0
        cause = os.strerror(error.errno or 0) if is_system_error else error.strerror
        settings = server._settings
        address = f"{settings.host}:{getattr(settings, port_setting)}"
        abort_start(server, f"cannot listen on {address} ({port_setting}): {cause}")


def require_free_port(server: MLServer, port_setting: str) -> None:
    """uvicorn would exit with the workers still running, and gRPC with a traceback."""
    settings = server._settings
    host = settings.host.strip("[]") or None
    port = getattr(settings, port_setting)
    with binding(server, port_setting):
        family, *_, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        socket.create_server(address, family=family).close()
