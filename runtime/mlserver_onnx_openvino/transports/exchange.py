"""One request and its reply, as each transport presents them to a model."""

import abc
import math
import random
import urllib.parse
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from ..core.errors import RequestError
from ..core.logs import LONGEST_ID, logger, printable, request_id
from ..core.messages import ModelInfo
from ..protocols.v2_response import V2Response
from ..serving.admission import Permit

Payload = TypeVar("Payload")

# Not `uuid4`, whose system call would hand the interpreter to another thread.
_random = random.Random()
_PLAIN_IN_HEADERS = bytes(range(0x21, 0x7F))


class Exchange(abc.ABC, Generic[Payload]):
    # The bytes that the request takes beyond those charged by `receive`.
    inflated = 0
    # The path asked to skip the pipeline.
    raw = False
    # When the caller stops waiting, on `time.monotonic`.
    deadline = math.inf

    def __init__(self, identifier: str | None) -> None:
        """An id that is found in the message later takes the place of `identifier`."""
        self.id = identifier or f"{_random.getrandbits(128):032x}"

    @abc.abstractmethod
    async def receive(self, ticket: Permit) -> bool:
        """Take in the request's bytes. True if they are quick to read."""

    @abc.abstractmethod
    def read(self, model: ModelInfo, inline: bool) -> Mapping[str, Any]:
        """The request in V2's JSON layout. With `inline`, may raise `NeedsThread`."""

    @abc.abstractmethod
    def write(self, reply: V2Response) -> Payload: ...

    async def find_id(self) -> None:
        """Called when the request fails, perhaps before it was read."""

    def log_failure(self, subject: str, error: RequestError, timing: str = "") -> None:
        level = logger.error if error.status == 500 else logger.warning
        lines = [
            f"{subject} status={error.status}{timing} error={error.message}",
            *error.trace.splitlines(),
        ]
        token = request_id.set(self.id)
        level("%s", "\n".join(map(printable, lines)))
        request_id.reset(token)


def header_safe(text: str) -> str:
    """Percent-encoded if it holds anything that a header cannot."""
    text = text[:LONGEST_ID]
    if text.isascii() and text.isprintable() and text == text.strip():
        return text
    return urllib.parse.quote(text, _PLAIN_IN_HEADERS, errors="replace")
