"""Sends a whole HTTP reply."""

from typing import Any

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from .bodies import HeaderList


async def send_body(send: Send, status: int, headers: HeaderList, body: bytes) -> None:
    """Header values must be safe already: see `header_safe`."""
    headers.append((b"content-length", b"%d" % len(body)))
    if status != 200 or not _wrote_head(getattr(send, "__self__", None), headers, body):
        await send(
            {"type": "http.response.start", "status": status, "headers": headers}
        )
    await send({"type": "http.response.body", "body": body})


def _wrote_head(cycle: Any, headers: HeaderList, body: bytes) -> bool:
    """uvicorn would search each header twice, at a tenth of a small request's cost.

    So in the plain case, with no middleware in between and nothing for uvicorn to
    add, we write the head and tell it so.
    """
    if (
        type(cycle) is not RequestResponseCycle
        or cycle.access_log
        or cycle.disconnected
        or cycle.flow.write_paused
        or not cycle.keep_alive
    ):
        return False
    lines = map(b": ".join, cycle.default_headers + headers)
    cycle.transport.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % b"\r\n".join(lines))
    cycle.response_started, cycle.chunked_encoding = True, False
    cycle.expected_content_length = len(body)
    return True
