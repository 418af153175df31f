"""Our logger, and the request id that marks every line written for a request."""

import logging
from contextvars import ContextVar

logger = logging.getLogger("mlserver.onnx_openvino")

# Request ids are cut to this many characters in logs and headers.
MAX_ID_LENGTH = 256

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def printable(text: str) -> str:
    """Returns the text on one line, with control characters escaped as Python does."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
