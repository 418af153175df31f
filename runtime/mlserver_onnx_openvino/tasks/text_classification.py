"""`text_classification`: a text or a pair in, its labels and their scores out."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from pydantic import PositiveInt

from ..config.hub.model_config import Activation
from ..config.settings import Count, Options
from ..core.errors import InvalidRequest, LoadError
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec
from ..scheduling.tokens import Text
from .agreement import SAME_LABEL
from .base import TaskModel, choose_output
from .detection import ModelMetadata
from .support.scores import OUTPUTS, Classes
from .support.text_task import Parts, TextOptions, TextParameters, TextTask


class ClassifierOptions(TextOptions):
    activation: Activation | None = None
    top_k: Count | None = None


class ClassifierParameters(TextParameters):
    top_k: PositiveInt | None = None
    # This has the name that transformers gives it.
    function_to_apply: Activation | None = None


class TextClassification(TextTask):
    name = "text_classification"
    options_type: ClassVar[type[Options]] = ClassifierOptions
    parameters_type: ClassVar[type[Parameters]] = ClassifierParameters
    measure = SAME_LABEL
    exports = {"ForSequenceClassification": "text-classification"}
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    optional_inputs: Sequence[TensorSpec] = (TensorSpec("text_pair", "BYTES", (-1,)),)
    outputs = OUTPUTS

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        return metadata.scores_texts

    def __init__(self, options: ClassifierOptions, model: TaskModel) -> None:
        super().__init__(options, model)
        output = choose_output(model, options.output, "logits")
        if len(output.shape or ()) != 2 or output.name == "sentence_embedding":
            raise LoadError(
                f"text_classification: expected output {output.name!r} to have a score "
                "for each text and class"
            )
        self.output = output.name
        self._top_k = options.top_k
        self.classes = Classes(model, output, self.config, options.activation)

    def preprocess(
        self, request: InferRequest, parameters: ClassifierParameters
    ) -> Iterator[Text]:
        inputs = request.inputs
        names = [name for name in ("text_input", "text_pair") if name in inputs]
        counts = [len(inputs[name]) for name in names]
        if counts[0] != counts[-1]:
            raise InvalidRequest(
                f"input 'text_pair': expected {counts[0]} texts, as in input "
                f"'text_input', got {counts[1]}"
            )

        def parts_of(group: slice) -> Iterator[Parts]:
            return self.tokenised(*(decoded(inputs[n][group], n) for n in names))

        return self.assembled("text_input", counts[0], parameters, parts_of)

    def split(self, outputs: Tensors, items: Sequence[Text]) -> list[Array]:
        return list(outputs[self.output][: len(items)].astype(np.float32))

    def postprocess(
        self,
        results: Sequence[Array],
        request: InferRequest,
        parameters: ClassifierParameters,
    ) -> Tensors:
        count = parameters.top_k or self._top_k or len(results[0])
        return self.classes.best(np.array(results), count, parameters.function_to_apply)


TASK = TextClassification
