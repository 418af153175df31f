"""`image_embedding`: an image in, one vector out."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..core.errors import LoadError
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors, TensorSpec
from .agreement import COSINE
from .base import TaskModel, choose_output
from .detection import ModelMetadata
from .support.image_task import ImageOptions, Images, ImageTask

_PROJECTED = "image_embeds"
_POOLED = "pooler_output"
_TOKENS = "last_hidden_state"
# Their vector is the first token's, as the graph gives it. CLIP's has one more norm.
_BY_FIRST_TOKEN = ("dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "deit")


class _Options(ImageOptions):
    output: str | None = None
    pooling: Literal["cls", "mean"] | None = None
    normalize: bool = False


class ImageEmbedding(ImageTask):
    name = "image_embedding"
    options_type = _Options
    measure = COSINE

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        outputs = metadata.outputs.keys()
        return (
            metadata.graph.input_names == {"pixel_values"}
            and not outputs.isdisjoint((_PROJECTED, _POOLED, _TOKENS))
            and "logits" not in outputs
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        super().__init__(options, model)
        by_first_token = self.config.model_type in _BY_FIRST_TOKEN
        # A classifier's checkpoint has no pooler, so its export has a random one.
        has_no_pooler = by_first_token and self.config.is_for("ForImageClassification")
        preferred = [_PROJECTED, _POOLED, _TOKENS]
        if options.pooling or has_no_pooler:
            preferred.reverse()
        output = choose_output(model, options.output, *preferred)
        is_chosen = options.output or options.pooling or output.name == _PROJECTED
        if self.config.is_for("WithProjection") and not is_chosen:
            raise LoadError(
                f"its vectors come from a projection, but it has no {_PROJECTED}. "
                "Optimum leaves that out: use a conversion that has it"
            )
        shape = list(output.shape or ())
        self._output = output.name
        self._normalizes = options.normalize
        self._pooling = options.pooling or ("cls" if by_first_token else None)
        if len(shape) == 2 or output.name == _POOLED:
            self._pooling = None
            sizes = shape[1:]
        elif len(shape) == 3 and self._pooling:
            sizes = shape[2:]
        else:
            choice = (
                f', or set "pipeline": {{"type": "{self.name}", "pooling": "cls"}} in '
                "parameters.extra, with the pooling that the model's card names"
            )
            raise LoadError(
                f"no file says how to make one vector of output {output.name!r}. "
                f"Export the model with {_POOLED} or {_PROJECTED}"
                + (choice if len(shape) == 3 else "")
            )
        width = -1 if -1 in sizes else math.prod(sizes)
        self.outputs = [TensorSpec("embedding", "FP32", (-1, width))]

    def split(self, outputs: Tensors, items: Sequence[Images]) -> list[Array]:
        vectors = outputs[self._output].astype(np.float32, copy=False)
        if self._pooling:
            vectors = vectors[:, 0] if self._pooling == "cls" else vectors.mean(1)
        return [vectors.reshape(len(vectors), -1).copy()]

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, _: Parameters
    ) -> Tensors:
        vectors = np.concatenate(results)
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return {"embedding": vectors}


TASK = ImageEmbedding
