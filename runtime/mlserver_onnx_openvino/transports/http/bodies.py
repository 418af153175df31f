"""Reads HTTP bodies within the size limit, and compresses and sends replies."""

import functools
import re
from collections.abc import Callable, Mapping

import deflate
from starlette.types import Receive, Send

from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import compress

from ...core.errors import Abandoned, InvalidRequest, RequestError, TooLarge
from ...protocols.v2_rest import dumps

Headers = Mapping[bytes, bytes]
HeaderList = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
SMALLEST_COMPRESSED = 500
_REFUSED_CODING = re.compile(rb"q=0(\.0*)?$")


async def read_body(
    receive: Receive,
    headers: Headers,
    chunks: list[bytes],
    on_chunk: Callable[[int], None] = lambda _: None,
) -> bytes:
    """`chunks` collects the pieces, so that the caller has them even after an error.

    `on_chunk` is called with the size of each piece, and may raise to stop the read.
    """
    limit, size = max_request_bytes(), 0
    if int(headers.get(b"content-length", 0)) > limit:
        raise TooLarge(over_limit("the request's body"))
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise Abandoned("the caller hung up before the end of the body")
        chunks.append(chunk := message.get("body", b""))
        size += len(chunk)
        if size > limit:
            raise TooLarge(over_limit("the request's body"))
        on_chunk(len(chunk))
        if not message.get("more_body"):
            if len(chunks) > 1:
                chunks[:] = [b"".join(chunks)]
            return chunks[0]


def is_compressed(headers: Headers) -> bool:
    coding = headers.get(b"content-encoding", b"").strip().lower()
    if coding in (b"", b"identity"):
        return False
    if coding not in (b"gzip", b"x-gzip", b"deflate"):
        raise InvalidRequest(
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


def error_body(error: RequestError, **fields: str) -> bytes:
    # The message may quote a lone surrogate from the request, which JSON cannot hold.
    return dumps({"error": str(error).encode(errors="replace").decode(), **fields})


def error_headers(error: RequestError) -> HeaderList:
    return [JSON, (b"retry-after", b"1")] if error.status == 429 else [JSON]


async def send_body(send: Send, status: int, headers: HeaderList, body: bytes) -> None:
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
