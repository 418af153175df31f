"""Request ids and callers in HTTP headers and gRPC metadata."""

import urllib.parse
from collections.abc import Iterable

from starlette.types import Scope

from ..core.caller import Caller
from ..core.logs import MAX_ID_LENGTH
from .context import EventHeaders

REQUEST_ID = b"x-request-id"

_VISIBLE_ASCII = bytes(range(0x21, 0x7F))


def reply_headers(request_id: str, events: EventHeaders) -> list[tuple[bytes, bytes]]:
    """The id and the CloudEvents headers of a successful reply."""
    safe = header_safe(request_id).encode()
    return [*events, (REQUEST_ID, safe), (b"ce-id", safe), (b"ce-requestid", safe)]


def error_id_header(request_id: str) -> tuple[bytes, bytes]:
    return REQUEST_ID, header_safe(request_id).encode()


def header_safe(text: str) -> str:
    """The text, percent-encoded if it holds anything that a header cannot."""
    text = text[:MAX_ID_LENGTH]
    if text.isascii() and text.isprintable() and text == text.strip():
        return text
    return urllib.parse.quote(text, _VISIBLE_ASCII, errors="replace")


def caller_of(
    headers: Iterable[tuple[bytes | str, bytes | str]], host: str | None
) -> Caller:
    """A header that comes several times counts with all of its values."""
    values: dict[str, list[str]] = {}
    for name, value in headers:
        values.setdefault(_as_text(name), []).append(_as_text(value))
    return Caller.of(values, host)


def http_caller(scope: Scope) -> Caller:
    client = scope.get("client")
    return caller_of(scope["headers"], client[0] if client else None)


def _as_text(value: bytes | str) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value
