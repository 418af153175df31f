"""What a transport needs from a protocol, and the part that all forms of V2 share."""

import abc
import functools
import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..core.caller import Caller
from ..core.messages import InferRequest, InferResult, ModelInfo
from ..core.parameters import flag, refuse_unknown
from .json_body import Frame
from .tabular import fit_inputs
from .v2_request import (
    INLINE_BYTES,
    LONGEST_CACHED_HEADER,
    ContentTypes,
    RequestHeader,
    read_header,
)
from .v2_response import (
    RequestedOutput,
    V2Response,
    read_requested_outputs,
    select_outputs,
)
from .v2_tensors import NeedsThread, read_tensors

Encoded = TypeVar("Encoded")

_LAYOUTS_KEPT = 256

# This replaces `uuid4`, whose system call would hand the GIL to another thread.
_random = random.Random()


@dataclass(frozen=True, slots=True)
class RequestLayout:
    """A request's checked header, and what follows from it for one model."""

    header: RequestHeader
    raw: bool
    outputs: list[RequestedOutput]


class ModelInterface:
    """What a protocol needs to know of the model that a request is for.

    A client's requests usually differ only in their values. So, much as a database
    keeps prepared statements, this keeps the layouts of recent requests, and a header
    that comes again is not parsed and checked again. Any thread may use it.
    """

    def __init__(
        self,
        name: str,
        version: str | None,
        info: ModelInfo,
        content_types: ContentTypes,
        takes_any_parameter: bool = False,
    ) -> None:
        """The flag is for a model that has code of its own before ours."""
        self.name = name
        self.version = version
        self._takes_any_parameter = takes_any_parameter
        self.info = info
        self.content_types = content_types
        # A cell for each form of message, and its bytes without the values.
        self._cell = functools.lru_cache(_LAYOUTS_KEPT)(lambda _: list[RequestLayout]())
        # A shortcut to the layout of the last JSON body with one input, and its action.
        self.last_frame: tuple[str, Frame, RequestLayout] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without layouts."""
        own = self.content_types, self._takes_any_parameter
        return ModelInterface, (self.name, self.version, self.info, *own)

    def read(
        self, message: Mapping[str, Any], raw: bool, is_flat: bool = False
    ) -> tuple[RequestLayout, list[Any]]:
        """A V2 message's layout, and the values of each input."""
        header = read_header(message, self.content_types)
        raw = raw or flag(header.parameters, "raw")
        raw = raw or self.info.is_for_graph(tensor.name for tensor in header.inputs)
        if header.parameters and not self._takes_any_parameter:
            self._refuse_unknown(header, raw, is_flat)
        outputs = read_requested_outputs(
            header, self.info, raw, self.content_types, self.name
        )
        values = [entry.get("data") for entry in message["inputs"]]
        return RequestLayout(header, raw, outputs), values

    def _refuse_unknown(self, header: RequestHeader, raw: bool, is_flat: bool) -> None:
        """No parameter can be meant to change a graph's answer, unless it is flat.

        There, a misspelt input becomes a parameter. Without a required input, the
        request gets the error that lists the inputs instead.
        """
        known = self.info.parameters_for(raw)
        signature = self.info.signature_for(raw)
        is_whole = signature.input_names <= {tensor.name for tensor in header.inputs}
        if known is not None and (known or is_flat) and is_whole:
            inputs = [spec.name for spec in signature.all_inputs]
            refuse_unknown(header.parameters, known, inputs)

    def remember(self, key: tuple[Hashable, bytes], layout: RequestLayout) -> None:
        # A pipeline could change a nested parameter, and later requests would see that.
        is_flat = {dict, list}.isdisjoint(map(type, layout.header.parameters.values()))
        if is_flat and len(key[1]) <= LONGEST_CACHED_HEADER:
            self._cell(key)[:] = [layout]

    def recall(self, key: tuple[Hashable, bytes]) -> RequestLayout | None:
        cell = self._cell(key) if len(key[1]) <= LONGEST_CACHED_HEADER else None
        return cell[0] if cell else None


class MessageCodec(abc.ABC, Generic[Encoded]):
    """Holds one request's message, decodes it, and encodes the results for it.

    `decode` and `encode` run on the event loop for small messages, and in a worker
    thread for large ones. They raise a `RequestError` for anything invalid.
    """

    # Whether the message looks small enough to decode on the event loop.
    is_small = False
    # Whether the caller wants the result in parts.
    is_stream = False
    # That of a reply over HTTP, if it is not JSON.
    reply_type: bytes | None = None
    # The transport sets this, if the model's handle has `needs_caller`.
    caller: Caller | None = None

    def __init__(self, request_id: str | None) -> None:
        # `decode` replaces this, if the message has an id of its own.
        self.id = request_id or _random.getrandbits(128).to_bytes(16).hex()

    @abc.abstractmethod
    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        """With `inline`, raise `NeedsThread` if the work turns out to be large."""

    @abc.abstractmethod
    def encode(self, model: ModelInterface, result: InferResult) -> Encoded: ...

    def framed(self, data: bytes) -> bytes:
        """A part of a stream, or the error that ends it, as server-sent events."""
        return b"data: %b\n\n" % data

    def closing_events(self) -> list[bytes]:
        """What follows the last part of a stream of server-sent events."""
        return []


class V2Codec(MessageCodec[Encoded]):
    """A subclass reads its kind of V2 message, and writes the response to it."""

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        layout, values = self._read(model)
        self._outputs = layout.outputs
        inputs, size = read_tensors(layout.header, values, inline)
        if layout.header.is_tabular:
            if inline and size > INLINE_BYTES:
                raise NeedsThread
            signature = model.info.signature_for(layout.raw)
            columns = model.content_types.columns
            inputs = fit_inputs(inputs, layout.header, signature, columns)
            size = max(size, sum(array.nbytes for array in inputs.values()))
        parameters = dict(layout.header.parameters)
        return InferRequest(self.id, inputs, parameters, layout.raw, deadline, size)

    def encode(self, model: ModelInterface, result: InferResult) -> Encoded:
        outputs = select_outputs(self._outputs, result.outputs)
        return self._write(V2Response(model.name, model.version, self.id, outputs))

    @abc.abstractmethod
    def _read(self, model: ModelInterface) -> tuple[RequestLayout, Sequence[Any]]:
        """As `ModelInterface.read`, or from the layouts that it has kept."""

    @abc.abstractmethod
    def _write(self, response: V2Response) -> Encoded: ...
