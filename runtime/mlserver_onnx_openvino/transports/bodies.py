"""HTTP bodies: read within the size limit, inflated within it, and compressed."""

import functools
import re
from collections.abc import Callable, Mapping

import deflate
from starlette.types import Receive

from np_gzip_core.errors import FormatError
from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import OverflowingStream, compress, inflate

from ..core.errors import Abandoned, InvalidRequest, RequestError, TooLarge
from ..protocols.v2_request import INLINE_BYTES, NeedsThread
from ..protocols.v2_rest import dumps

Headers = Mapping[bytes, bytes]
HeaderList = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
_SMALLEST_COMPRESSED = 500
_REFUSED_CODING = re.compile(rb"q=0(\.0*)?$")


async def read_body(
    receive: Receive,
    headers: Headers,
    chunks: list[bytes],
    charge: Callable[[int], None] = lambda _: None,
) -> bytes:
    """`chunks` collects the pieces, so that the caller has them after a refusal."""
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
        charge(len(chunk))
        if not message.get("more_body"):
            chunks[:] = [b"".join(chunks)]
            return chunks[0]


def is_compressed(headers: Headers) -> bool:
    if b"content-encoding" not in headers:
        return False
    coding = headers[b"content-encoding"].strip().lower()
    if coding in (b"", b"identity"):
        return False
    if coding not in (b"gzip", b"x-gzip", b"deflate"):
        raise InvalidRequest(
            "expected gzip or deflate as Content-Encoding, got "
            f"{coding.decode('latin-1')!r:.40}"
        )
    return True


def inflate_body(body: bytes, inline: bool = False) -> bytes:
    limit = max_request_bytes()
    try:
        return bytes(inflate(body, min(limit, INLINE_BYTES) if inline else limit))
    except OverflowingStream:
        if inline:
            raise NeedsThread from None
        raise TooLarge(over_limit("the request's inflated body")) from None
    except FormatError as error:
        raise InvalidRequest(f"the body has a Content-Encoding, but {error}") from None


def compress_body(body: bytes, accepted: bytes, headers: HeaderList) -> bytes:
    """Compress if Accept-Encoding allows it, and note that in `headers`."""
    coding = _preferred_coding(accepted)
    if coding is None or len(body) < _SMALLEST_COMPRESSED:
        return body
    headers += [(b"content-encoding", coding), (b"vary", b"Accept-Encoding")]
    return (
        compress(body) if coding == b"gzip" else bytes(deflate.zlib_compress(body, 1))
    )


@functools.lru_cache(64)
def _preferred_coding(accepted: bytes) -> bytes | None:
    offers = accepted.lower().replace(b" ", b"").split(b",")
    names = {o.partition(b";")[0] for o in offers if not _REFUSED_CODING.search(o)}
    return next((name for name in (b"gzip", b"deflate") if name in names), None)


def error_reply(error: RequestError, **fields: str) -> tuple[HeaderList, bytes]:
    headers = [JSON, (b"retry-after", b"1")] if error.status == 429 else [JSON]
    text = str(error).encode(errors="replace").decode()
    return headers, dumps({"error": text, **fields})
