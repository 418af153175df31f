"""The size limit, and the allowance that it gives one request."""

import functools
import os

from .errors import LimitError

SETTING = "MLSERVER_OPENVINO_MAX_REQUEST_BYTES"
DEFAULT_BYTES = 128 * 1024 * 1024


@functools.cache
def max_request_bytes() -> int:
    text = os.environ.get(SETTING, "").strip() or str(DEFAULT_BYTES)
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"{SETTING}: expected a number of bytes above 0, got {text!r}")
    return int(text)


def over_limit(what: str) -> str:
    return f"{what} is over the limit of {max_request_bytes()} bytes ({SETTING})"


class Allowance:
    """The bytes that the tensors of one request may still take once decoded."""

    __slots__ = ("spent",)

    def __init__(self, spent: int = 0) -> None:
        self.spent = spent

    @property
    def left(self) -> int:
        return max_request_bytes() - self.spent

    def spend(self, size: int) -> None:
        if size > self.left:
            raise LimitError(over_limit("the decoded size of the request's tensors"))
        self.spent += size
