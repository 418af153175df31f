"""Notices HTTP clients that hang up, or stop sending, while they hold a place."""

import asyncio
from typing import Any

from starlette.types import Receive

# A request that is answered within a round costs no timer or task of its own.
_ROUND_SECONDS = 0.05
SILENCE_SECONDS = 60


class Watch:
    """One request. If its client is gone, its handler is cancelled."""

    __slots__ = ("_handler", "_listener", "_receive", "has_body", "is_gone", "rounds")

    def __init__(self, receive: Receive) -> None:
        self._receive, self._handler = receive, asyncio.current_task()
        self._listener: asyncio.Task[Any] | None = None
        self.has_body = self.is_gone = False
        # Since the client last sent anything.
        self.rounds = 0

    def visit(self) -> None:
        self.rounds += 1
        if not self.has_body:
            if self.rounds * _ROUND_SECONDS > SILENCE_SECONDS:
                self._give_up()
        elif self._listener is None:
            self._listener = asyncio.create_task(self._listen())

    def end(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def _listen(self) -> None:
        await self._receive()  # After the body, only a disconnect can come.
        self._give_up()

    def _give_up(self) -> None:
        if self._handler and not self.is_gone:
            self.is_gone = True
            self._handler.cancel()


class Watchman:
    def __init__(self) -> None:
        self._watches: set[Watch] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, receive: Receive) -> Watch:
        watch = Watch(receive)
        self._watches.add(watch)
        if self._timer is None:
            self._set_timer()
        return watch

    def release(self, watch: Watch) -> None:
        self._watches.discard(watch)
        watch.end()

    def _set_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._round)

    def _round(self) -> None:
        self._timer = None
        for watch in self._watches:
            watch.visit()
        if self._watches:
            self._set_timer()
