"""uvicorn's HTTP/1.1 connection, with the time-outs that it lacks."""

import asyncio
from typing import cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..config.server_settings import server_settings
from ..transports.half_close import HalfClosedTransport
from ..transports.shedding import open_connections


class TimedH11Protocol(H11Protocol):
    """Closes a connection whose request's head or whose reply does not move on."""

    _waiting_seconds = 0
    _unread_seconds = 0
    _unread_bytes = 0
    _is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        open_connections.add(self)
        self._timer = self.loop.call_later(1, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        open_connections.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        open_connections.heard_at[self] = self.loop.time()
        super().data_received(data)

    def awaits_client(self) -> bool:
        return not (self._owes_reply() or self.transport.get_write_buffer_size())

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the connection open, for the reply to a whole request."""
        if not (self._owes_reply() and self.transport.can_write_eof()):
            return False
        cycle = self.cycle
        stand_in = HalfClosedTransport(self.transport, lambda: cycle.response_started)
        cycle.transport = cast(asyncio.Transport, stand_in)
        cycle.keep_alive = False
        return True

    def _owes_reply(self) -> bool:
        cycle = self.cycle
        return bool(cycle) and not (cycle.more_body or cycle.response_complete)

    def resume_writing(self) -> None:
        self._unread_seconds = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._waiting_seconds = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        self._is_stopping = True
        super().shutdown()

    def _tick(self) -> None:
        settings = server_settings()
        unread = self.transport.get_write_buffer_size()
        is_stalled = 0 < self._unread_bytes <= unread
        self._unread_seconds = self._unread_seconds + 1 if is_stalled else 0
        self._unread_bytes = unread
        # After an early refusal, the rest of the body may still be on its way.
        is_head = self.conn.their_state is h11.IDLE
        limit = (
            settings.head_timeout_seconds
            if is_head
            else settings.client_timeout_seconds
        )
        is_answering = unread or (self.cycle and not self.cycle.response_complete)
        if not (is_answering or self.timeout_keep_alive_task):
            self._waiting_seconds += 1
        # TLS would wait half a minute for an idle client to confirm the close.
        is_done = self._is_stopping and self.transport.is_closing() and not unread
        if (
            is_done
            or self._waiting_seconds > limit
            or self._unread_seconds >= settings.client_timeout_seconds
        ):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(1, self._tick)
