"""What a transport needs from a protocol, and the part that all forms of V2 share."""

import abc
import random
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from ..core.messages import InferRequest, InferResult, ModelInfo
from .v2_request import ContentTypes, V2Request, flag, read_request
from .v2_response import (
    RequestedOutput,
    V2Response,
    read_requested_outputs,
    select_outputs,
)

Encoded = TypeVar("Encoded")

# This replaces `uuid4`, whose system call would hand the GIL to another thread.
_random = random.Random()


class ModelInterface:
    """What a protocol needs to know of the model that a request is for."""

    def __init__(
        self,
        name: str,
        version: str | None,
        info: ModelInfo,
        content_types: ContentTypes,
    ) -> None:
        self.name, self.version = name, version
        self.info, self.content_types = info, content_types
        # What a request gets if it names no outputs and has no parameters.
        self.default_outputs = self.requested_outputs(V2Request({}, {}, [], 0), False)

    def requested_outputs(self, request: V2Request, raw: bool) -> list[RequestedOutput]:
        signature = self.info.signature_for(raw)
        return read_requested_outputs(request, signature, self.content_types, self.name)


class MessageCodec(abc.ABC, Generic[Encoded]):
    """Holds one request's message, decodes it, and encodes the results for it.

    `decode` and `encode` run on the event loop for small messages, and in a worker
    thread for large ones. They raise a `RequestError` for anything invalid.
    """

    # Whether the message looks small enough to decode on the event loop.
    is_small = False

    def __init__(self, request_id: str | None) -> None:
        # `decode` replaces this, if the message has an id of its own.
        self.id = request_id or f"{_random.getrandbits(128):032x}"

    @abc.abstractmethod
    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        """With `inline`, raise `NeedsThread` if the work turns out to be large."""

    @abc.abstractmethod
    def encode(self, model: ModelInterface, result: InferResult) -> Encoded: ...


class V2Codec(MessageCodec[Encoded]):
    """A subclass converts its message to V2's JSON layout, and the response back."""

    # The route itself asks to skip the pipeline.
    raw = False

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        request = read_request(self._read(model.info), model.content_types, inline)
        parameters = request.parameters
        raw = self.raw or flag(parameters, "raw")
        if request.outputs or parameters or raw:
            self._outputs = model.requested_outputs(request, raw)
        else:
            self._outputs = model.default_outputs
        return InferRequest(
            self.id, request.inputs, parameters, raw, deadline, request.decoded_bytes
        )

    def encode(self, model: ModelInterface, result: InferResult) -> Encoded:
        outputs = select_outputs(self._outputs, result.outputs, model.info.labels)
        return self._write(V2Response(model.name, model.version, self.id, outputs))

    @abc.abstractmethod
    def _read(self, info: ModelInfo) -> Mapping[str, Any]: ...

    @abc.abstractmethod
    def _write(self, response: V2Response) -> Encoded: ...
