"""Tells a client that has only shut its sending side from one that has left.

Both look the same until we write. So a request that takes a while is sent the first
byte of its reply early, and a client that has left answers that with a reset.
"""

import asyncio
import select
import socket
from collections.abc import Callable, Iterable
from typing import Any

# Every HTTP/1.1 reply starts with this.
_FIRST_BYTE = b"H"
_POLL_SECONDS = 0.02


def has_hung_up(transport: asyncio.Transport) -> bool:
    """Whether the client has shut its sending side, even behind bytes not yet read."""
    if transport.is_closing():
        return False
    poller = select.poll()
    # Only Linux has this event. Elsewhere, a reset still shows.
    poller.register(transport.get_extra_info("socket"), getattr(select, "POLLRDHUP", 0))
    return bool(poller.poll(0))


class HalfClosedTransport:
    """Replaces the transport after the client's EOF, while a reply is still owed."""

    def __init__(
        self, transport: asyncio.Transport, has_reply_begun: Callable[[], bool]
    ) -> None:
        self._transport = transport
        self._has_reply_begun = has_reply_begun
        self._is_ahead = False
        asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._is_ahead and data:
            self._is_ahead = False
            data = data[len(_FIRST_BYTE) :]
        self._transport.write(data)

    def writelines(self, parts: Iterable[bytes]) -> None:
        for part in parts:
            self.write(part)

    def _poll(self) -> None:
        if self._transport.is_closing():
            return
        client_socket = self._transport.get_extra_info("socket")
        if client_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
            return
        if not (self._is_ahead or self._has_reply_begun()):
            self._transport.write(_FIRST_BYTE)
            self._is_ahead = True
        asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)
