"""The shape that errors have on Hugging Face's servers."""

from ...core.errors import RequestError
from ..json_body import dumps

_TYPES = {429: "overloaded", 503: "unhealthy"}


def error_body(error: RequestError) -> bytes:
    kind = "backend" if error.status >= 500 else "validation"
    kind = _TYPES.get(error.status, kind)
    return dumps({"error": error.as_text(), "error_type": kind})
