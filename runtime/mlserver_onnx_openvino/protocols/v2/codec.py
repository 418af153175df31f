"""The part of decoding and encoding that all forms of V2 share."""

import abc
from collections.abc import Sequence
from typing import Any

from ...core.messages import InferRequest, InferResult
from ..codec import INLINE_BYTES, Encoded, MessageCodec, NeedsThread
from ..interface import ModelInterface
from .layouts import RequestLayout
from .replies import output_tensors
from .response import V2Response, select_outputs
from .tabular import fit_inputs
from .tensors import read_tensors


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
        outputs = select_outputs(self._outputs, output_tensors(result))
        return self._write(V2Response(model.name, model.version, self.id, outputs))

    @abc.abstractmethod
    def _read(self, model: ModelInterface) -> tuple[RequestLayout, Sequence[Any]]:
        """Returns what `read_layout` does, perhaps from the `LayoutCache`."""

    @abc.abstractmethod
    def _write(self, response: V2Response) -> Encoded: ...
