"""`text_embedding`: text in, one pooled and normalised vector out."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ..core.errors import LoadError
from ..core.settings import Count, Options, parse_options
from ..core.tensors import Tensors, TensorSpec
from .base import Pipeline
from .common import choose_output
from .tokens import Tokens, other_inputs

# Requests whose lengths round up to the same multiple can share a batch.
_LENGTH_STEP = 16


class _Options(Options):
    pooling: Literal["mean", "cls"] = "mean"
    normalize: bool = True
    max_length: Count | None = None
    output: str | None = None


class TextEmbedding(Pipeline):
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        self._tokens = Tokens(self, self._options.max_length)
        if others := other_inputs(self.graph_inputs):
            raise LoadError(f"text_embedding has no value for input {others[0].name!r}")
        if all(spec.name != "attention_mask" for spec in self.graph_inputs):
            raise LoadError(
                "text_embedding needs an input 'attention_mask', to hide padding"
            )
        output = choose_output(self.graph_outputs, self._options.output)
        if not output.shape or len(output.shape) not in (2, 3):
            raise LoadError(
                f"text_embedding: expected output {output.name!r} to have rank 2 or 3"
            )
        self._output = output.name
        self.outputs = [TensorSpec("embedding", "FP32", (-1, output.shape[-1]))]

    def preprocess(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        return self._tokens.encode(
            inputs["text_input"], "text_input", step=_LENGTH_STEP
        )[0]

    def postprocess(
        self, outputs: Tensors, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Tensors:
        vectors = outputs[self._output].astype(np.float32, copy=False)
        if vectors.ndim == 3 and self._options.pooling == "cls":
            vectors = vectors[:, 0]
        elif vectors.ndim == 3:
            mask = inputs["attention_mask"].astype(np.float32)[..., None]
            vectors = (vectors * mask).sum(axis=1) / np.maximum(mask.sum(axis=1), 1)
        if self._options.normalize:
            vectors = vectors / np.maximum(
                np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12
            )
        return {"embedding": vectors}
