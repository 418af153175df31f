"""Request ids in HTTP headers and gRPC metadata."""

import urllib.parse

from ..core.logs import LONGEST_ID

REQUEST_ID = "x-request-id"
# Each of these carries the request's id in a successful reply.
ID_HEADERS = (REQUEST_ID, "ce-id", "ce-requestid")

_VISIBLE_ASCII = bytes(range(0x21, 0x7F))


def header_safe(text: str) -> str:
    """The text, percent-encoded if it holds anything that a header cannot."""
    text = text[:LONGEST_ID]
    if text.isascii() and text.isprintable() and text == text.strip():
        return text
    return urllib.parse.quote(text, _VISIBLE_ASCII, errors="replace")
