"""Cancels the requests of HTTP clients that have hung up.

ASGI reports a disconnect only to a task that waits in `receive`. Such a task for every
request would cost too much, so only requests that last for two ticks get one.
"""

import asyncio
from typing import Any

from starlette.types import Receive

_TICK_SECONDS, _TICKS_BEFORE_LISTENING = 0.05, 2


class MonitoredRequest:
    """Create it in the request's task, which is cancelled if the client is gone."""

    # The request's task sets `has_body`, as until then it calls `receive` itself.
    has_body = is_gone = False
    _ticks = 0
    _listener: asyncio.Task[Any] | None = None

    def __init__(self, receive: Receive) -> None:
        self._receive, self._task = receive, asyncio.current_task()

    def tick(self) -> None:
        self._ticks += self.has_body
        if self._ticks == _TICKS_BEFORE_LISTENING:
            self.listen()

    def listen(self) -> None:
        """A request that is sure to last can call this once it has its body."""
        if not self._listener:
            self._listener = asyncio.create_task(self._listen())

    def stop(self) -> None:
        if self._listener:
            self._listener.cancel()
        # A cancelled task refers back to us, and the cycle would keep the body alive.
        self._listener = self._task = None

    async def _listen(self) -> None:
        await self._receive()  # After the body, only a disconnect can come.
        self._cancel()

    def _cancel(self) -> None:
        if self._task and not self.is_gone:
            self.is_gone = True
            self._task.cancel()


class DisconnectMonitor:
    """Ticks all requests in flight from one timer. Only the event loop uses it."""

    def __init__(self) -> None:
        self._requests: set[MonitoredRequest] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, request: MonitoredRequest) -> None:
        self._requests.add(request)
        if self._timer is None:
            self._set_timer()

    def remove(self, request: MonitoredRequest) -> None:
        self._requests.discard(request)
        request.stop()

    def _set_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        for request in self._requests:
            request.tick()
        if self._requests:
            self._set_timer()
