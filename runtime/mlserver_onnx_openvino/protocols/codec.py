"""The interface between a transport and a protocol."""

import abc
import random
from typing import Generic, TypeVar

from ..core.caller import Caller
from ..core.errors import RequestError
from ..core.messages import InferRequest, InferResult
from .interface import ModelInterface

Encoded = TypeVar("Encoded")
# The body of an HTTP reply, and the length of its JSON if binary tensors follow that.
RestBody = tuple[bytes, int | None]
# Decoding or encoding up to this much costs less than a hand-over to a thread.
INLINE_BYTES = 64 * 1024


# This replaces `uuid4`, whose system call would hand the GIL to another thread.
_random = random.Random()


class NeedsThread(Exception):
    """The request is too much work for the event loop, so a thread must decode it."""


class MessageCodec(abc.ABC, Generic[Encoded]):
    """Holds one request's message, decodes it, and encodes the results for it.

    `decode` and `encode` run on the event loop for small messages, and in a worker
    thread for large ones. They raise a `RequestError` for anything invalid.
    """

    # Whether the message looks small enough to decode on the event loop.
    is_small = False
    # This is false if even a small result takes long to encode.
    encodes_inline = True
    # Whether the caller wants the result in parts.
    is_stream = False
    # The transport sets this if the model's handle has `needs_caller`.
    caller: Caller | None = None

    def __init__(self, request_id: str | None) -> None:
        # `decode` replaces this, if the message has an id of its own.
        self.id = request_id or _random.getrandbits(128).to_bytes(16).hex()

    @abc.abstractmethod
    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        """Returns the request.

        With `inline`, raises `NeedsThread` if it is too much work.
        """

    @abc.abstractmethod
    def encode(self, model: ModelInterface, result: InferResult) -> Encoded: ...


class HttpCodec(MessageCodec[RestBody]):
    """A protocol over HTTP. In a stream, `encode` returns server-sent events."""

    # The content type of the reply, if that is neither JSON nor events.
    reply_type: bytes | None = None

    @abc.abstractmethod
    def error_body(self, error: RequestError) -> bytes:
        """The body of the reply to a request that failed."""

    def error_event(self, error: RequestError) -> bytes | None:
        """The last event of a stream that failed after its status was sent.

        None breaks the reply off, where it has no place for an error.
        """
        return server_sent_event(self.error_body(error))

    def closing_events(self) -> bytes:
        """The events that follow the last result of a stream."""
        return b""


def server_sent_event(data: bytes, name: str | None = None) -> bytes:
    if name is None:
        return b"data: %b\n\n" % data
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
