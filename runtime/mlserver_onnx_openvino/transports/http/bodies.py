"""Reads HTTP bodies within the size limit, and compresses and sends replies."""

import functools
import re
from collections.abc import Callable, Mapping

import deflate
from starlette.types import Message, Receive, Send

from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import compress

from ...core.errors import Abandoned, RequestError, TooLarge, UnsupportedEncoding
from ...protocols.json_body import dumps
from ...serving.admission import Permit
from ...serving.memory import Transfer

Headers = Mapping[bytes, bytes]
HeaderList = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
MIN_COMPRESSED_BYTES = 500
# A larger reply is handed to the server in parts, and charged to the memory budget
# until the client has taken them.
PART_BYTES = 256 * 1024
_ERROR_HEADERS = {
    401: (b"www-authenticate", b"Bearer"),
    415: (b"accept-encoding", b"gzip, deflate"),
    429: (b"retry-after", b"1"),
}
_REFUSED_CODING = re.compile(rb"q=0(\.0*)?$")


async def read_body(
    receive: Receive, headers: Headers, chunks: list[bytes], permit: Permit
) -> bytes:
    """Reads a body. The pieces go into `chunks`, so the caller has them even after an
    error.
    """
    limit = max_request_bytes()
    size = 0
    if (announced := int(headers.get(b"content-length", 0))) > limit:
        raise TooLarge(over_limit("the request's body"))
    permit.expect(announced)
    with Transfer(permit.release) as transfer:
        while True:
            message = await receive()
            size += take_chunk(message, chunks, permit, size)
            transfer.progress(len(chunks[-1]))
            if not message.get("more_body"):
                break
    if len(chunks) > 1:
        chunks[:] = [b"".join(chunks)]
    return chunks[0]


def take_chunk(
    message: Message, chunks: list[bytes], permit: Permit, size_so_far: int = 0
) -> int:
    """Add a received piece of a body to `chunks`, and return its size."""
    if message["type"] != "http.request":
        raise Abandoned("the caller hung up before the end of the body")
    chunk = message.get("body", b"")
    chunks.append(chunk)
    if size_so_far + len(chunk) > max_request_bytes():
        raise TooLarge(over_limit("the request's body"))
    permit.charge(len(chunk))
    return len(chunk)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` through which another application can read the body again."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def is_compressed(headers: Headers) -> bool:
    coding = headers.get(b"content-encoding", b"").strip().lower()
    if coding in (b"", b"identity"):
        return False
    if coding not in (b"gzip", b"x-gzip", b"deflate"):
        raise UnsupportedEncoding(
            "expected gzip or deflate as Content-Encoding, got "
            f"{coding.decode('latin-1')!r:.40}"
        )
    return True


@functools.lru_cache(64)
def preferred_coding(accept_encoding: bytes) -> bytes | None:
    offers = accept_encoding.lower().replace(b" ", b"").split(b",")
    names = {o.partition(b";")[0] for o in offers if not _REFUSED_CODING.search(o)}
    return next((name for name in (b"gzip", b"deflate") if name in names), None)


def compress_body(body: bytes, coding: bytes) -> bytes:
    if coding == b"gzip":
        return compress(body)
    return bytes(deflate.zlib_compress(body, 1))


def error_body(error: RequestError) -> bytes:
    return dumps({"error": error.as_text()})


def error_headers(error: RequestError) -> HeaderList:
    extra = _ERROR_HEADERS.get(error.status)
    return [JSON, extra] if extra else [JSON]


async def send_body(send: Send, status: int, headers: HeaderList, body: bytes) -> None:
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_closing(send: Send, error: Abandoned) -> None:
    """Sends 408 to a client that we gave up on, in case it is still reading."""
    await send_body(send, 408, [JSON, (b"connection", b"close")], error_body(error))


async def send_in_parts(
    send: Send, body: bytes, release: Callable[[], None], more_body: bool = False
) -> None:
    """Send a body as fast as the client takes it. See `Transfer` for a slow client."""
    with Transfer(release) as transfer:
        for start in range(0, len(body), PART_BYTES):
            part = body[start : start + PART_BYTES]
            more = more_body or start + PART_BYTES < len(body)
            await send({"type": "http.response.body", "body": part, "more_body": more})
            transfer.progress(len(part))
