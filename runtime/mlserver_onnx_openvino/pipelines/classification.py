"""`text_classification`: a text or a pair in, its labels and their scores out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import InvalidRequest, LoadError
from ..core.parameters import whole_number
from ..core.settings import Count, parse_options
from ..core.tensors import Array, Tensors, TensorSpec
from ..scheduling.texts import Text
from .common import choose_output
from .hub.config import Activation, read_config
from .scores import OUTPUTS, Classes
from .text_task import Parts, TextOptions, TextTask
from .tokens import decoded


class _Options(TextOptions):
    activation: Activation | None = None
    top_k: Count | None = None


class TextClassification(TextTask):
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    optional_inputs = (TensorSpec("text_pair", "BYTES", (-1,)),)
    outputs = OUTPUTS
    parameters = frozenset({"top_k", "truncate"})

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        options, config = self._options, read_config(self.folders)
        self.load_tokens(config, options)
        output = choose_output(self.graph_outputs, options.output, "logits")
        if len(output.shape or ()) != 2 or output.name == "sentence_embedding":
            raise LoadError(
                f"text_classification: expected output {output.name!r} to have a score "
                "for each text and class"
            )
        self._output = output.name
        self._classes = Classes(self, output, config, options.activation)

    def texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[list[Text]]:
        whole_number(parameters, "top_k", 1)
        names = [name for name in ("text_input", "text_pair") if name in inputs]
        counts = [len(inputs[name]) for name in names]
        if counts[0] != counts[-1]:
            raise InvalidRequest(
                f"input 'text_pair': expected {counts[0]} texts, as in input "
                f"'text_input', got {counts[1]}"
            )

        def parts_of(group: slice) -> Iterator[Parts]:
            return self.tokenised(*(decoded(inputs[n][group], n) for n in names))

        return self.in_groups("text_input", counts[0], parameters, parts_of)

    def rows(self, outputs: Tensors, texts: Sequence[Text]) -> Array:
        return outputs[self._output][: len(texts)].astype(np.float32)

    def reply(self, rows: Array, parameters: Mapping[str, Any]) -> Tensors:
        count = whole_number(parameters, "top_k", self._options.top_k or rows.shape[1])
        return self._classes.best(rows, count)
