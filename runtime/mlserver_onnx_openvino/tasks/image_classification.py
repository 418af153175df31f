"""`image_classification`: an image in, the likeliest labels and their scores out."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from ..config.hub.model_config import Activation
from ..config.settings import Count
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors
from .agreement import SAME_LABEL
from .base import TaskModel, choose_output
from .detection import ModelMetadata
from .support.image_task import ImageOptions, Images, ImageTask
from .support.scores import OUTPUTS, Classes


class _Options(ImageOptions):
    top_k: Count = 5
    activation: Activation | None = None
    output: str | None = None


class _Parameters(Parameters):
    top_k: PositiveInt | None = None
    function_to_apply: Activation | None = None


class ImageClassification(ImageTask):
    name = "image_classification"
    options_type = _Options
    parameters_type = _Parameters
    measure = SAME_LABEL
    outputs = OUTPUTS
    exports = {"ForImageClassification": "image-classification"}

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        config = metadata.config
        return (
            metadata.graph.input_names == {"pixel_values"}
            and (config.is_for("ForImageClassification") or not config.architectures)
            and len(metadata.outputs.get("logits", ())) == 2
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        super().__init__(options, model)
        output = choose_output(model, options.output, "logits")
        self._output = output.name
        self._top_k = options.top_k
        self._classes = Classes(model, output, self.config, options.activation)

    def split(self, outputs: Tensors, items: Sequence[Images]) -> list[Array]:
        rows = len(items[0].files)
        return [outputs[self._output].astype(np.float32).reshape(rows, -1)]

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        top_k = parameters.top_k or self._top_k
        logits = np.concatenate(results)
        return self._classes.best(logits, top_k, parameters.function_to_apply)


TASK = ImageClassification
