"""Sends requests to the models of another process, where a `ModelServer` answers."""

import asyncio
import socket
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from dataclasses import replace

from ...config.model_info import ModelInfo
from ...core.errors import RequestError, Unavailable
from ...core.messages import InferRequest, InferResult, Statistics
from ...ipc.handover import Handover
from ...ipc.log_relay import Record, write_record
from ...ipc.peer import Peer
from ...scheduling.coalescer import Coalescer
from ..spec import ModelSpec

# The calls that made a model's process end itself, and the error that they get.
Blame = tuple[Collection[int], RequestError]


class Interrupted(Unavailable):
    """Another request had the process ended, so this one may be sent again."""


class ModelClient:
    """The connection to one process. It is used on the event loop.

    Once the connection has closed, requests wait until `fail` gives the cause.
    """

    # A `ProcessSupervisor` sets this, to pass further connections to the process.
    handover: Handover

    def __init__(self) -> None:
        self._peer = Peer(self)
        self.closed = self._peer.closed
        self.statistics = Statistics()
        # The supervisor counts this up, and each report of the process resets it.
        self.silent_seconds = 0.0
        # This is set if the process has ended itself.
        self.blame: Blame | None = None
        self._cause: str | None = None
        self._has_failed = asyncio.Event()

    @property
    def request_count(self) -> int:
        return len(self._peer.outgoing)

    async def open(self, end: socket.socket, spec: ModelSpec) -> ModelInfo:
        """Has the process load the model. Raises its `LoadError` if it cannot."""
        await self._peer.open(end)
        info: ModelInfo = await self._peer.call("load", spec)
        self._send_in_groups_of(info.max_batch_size)
        return info

    async def join(self, end: socket.socket, max_batch_size: int = 0) -> None:
        """Use this in place of `open` for a process that has its models already."""
        await self._peer.open(end)
        self._send_in_groups_of(max_batch_size)

    def infer(self, request: InferRequest, model: int = 0) -> Awaitable[InferResult]:
        return self._peer.call(
            "infer",
            model,
            replace(request, hold=None),
            on_progress=request.hold,
            defer=self._defer,
        )

    def stream(
        self, request: InferRequest, model: int = 0
    ) -> AsyncGenerator[InferResult, None]:
        return self._peer.stream(
            "stream", model, replace(request, hold=None), on_progress=request.hold
        )

    def fail(self, cause: str) -> None:
        """Closes the connection, and ends all requests with an error that says why."""
        if self._cause is not None:
            return
        self._cause = cause
        if self.blame:
            calls, error = self.blame
            for number in calls:
                self._peer.fail_call(number, error)
            self._peer.close(Interrupted(cause))
        else:
            self._peer.close(Unavailable(cause))
        self._has_failed.set()

    async def wait_for_failure(self) -> tuple[str, Blame | None]:
        """Returns what another client of the same process needs for its `fail`."""
        await self._has_failed.wait()
        assert self._cause is not None
        return self._cause, self.blame

    # The other process calls the next three methods.

    def on_statistics(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.silent_seconds = 0

    def on_log(self, record: Record) -> None:
        write_record(record)

    def on_exit(self, calls: Collection[int], error: RequestError) -> None:
        self.blame = calls, error
        self.closed.set()

    def _send_in_groups_of(self, size: int) -> None:
        """Requests that arrive together are sent together, so that they share a batch.

        The other process cannot see that this one is still reading more of them.
        """
        self._coalescer = Coalescer(size, _send_all, asyncio.get_running_loop())

    def _defer(self, send: Callable[[], None]) -> None:
        self._coalescer.add(send, time.monotonic(), self.request_count > 1)


def _send_all(senders: list[Callable[[], None]]) -> None:
    for send in senders:
        send()
