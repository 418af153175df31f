"""`rerank`: a query and documents in, a cross-encoder's score for each document out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..core.errors import LoadError
from ..core.messages import RELEVANCE
from ..core.parameters import flag, whole_number
from ..core.settings import parse_options
from ..core.tensors import Array, Tensors, TensorSpec
from ..scheduling.texts import Text
from .common import choose_output
from .hub.config import Activation, Config, read_config
from .hub.sentence import Wrapper, read_modules, read_wrapper
from .scores import activate
from .text_task import Parts, TextOptions, TextTask
from .tokens import decoded

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": "sigmoid", "Identity": "none"}


class _Options(TextOptions):
    activation: Literal["sigmoid", "none"] | None = None
    # Cohere's API cuts documents too.
    truncate: bool = True


class Rerank(TextTask):
    inputs = (
        TensorSpec("query", "BYTES", (1,)),
        TensorSpec("documents", "BYTES", (-1,)),
    )
    outputs = (TensorSpec("score", "FP32", (-1,)),)
    parameters = frozenset({"max_tokens_per_doc", "truncate"})

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        options, config = self._options, read_config(self.folders)
        wrapper, modules = read_wrapper(self.folders), read_modules(self.folders)
        if modules.lacked or modules.pooling or wrapper.default_prompt_name:
            raise LoadError(
                "rerank cannot apply a default prompt, or a module after the model"
            )
        self.load_tokens(config, options)
        output = choose_output(self.graph_outputs, options.output, "logits")
        if list(output.shape or ())[1:] not in ([], [1]):
            raise LoadError(
                f"rerank: expected one score for each pair in output {output.name!r}, "
                f"got shape {output.shape}. Use the pipeline text_classification"
            )
        self._output = output.name
        self._is_activated = output.name in self.plan.probability_outputs
        self._activation = options.activation or (
            "none" if self._is_activated else _declared(config, wrapper)
        )

    def texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[list[Text]]:
        most = whole_number(parameters, "max_tokens_per_doc", 0) or None
        (asked,), documents = decoded(inputs["query"], "query"), inputs["documents"]
        (query,) = self.tokens.tokenise([asked])

        def parts_of(group: slice) -> Iterator[Parts]:
            found = decoded(documents[group], "documents")
            for text, ids in zip(found, self.tokens.tokenise(found), strict=True):
                yield (query, ids[:most]), () if most else (asked, text)

        yield from self.in_groups("documents", len(documents), parameters, parts_of)

    def rows(self, outputs: Tensors, texts: Sequence[Text]) -> Array:
        return (
            outputs[self._output][: len(texts)]
            .astype(np.float32)
            .reshape(len(texts), 1)
        )

    def reply(self, rows: Array, parameters: Mapping[str, Any]) -> Tensors:
        if not flag(parameters, RELEVANCE, False):
            return {"score": activate(rows[:, 0], self._activation)}
        # In FP32, the best documents would all come out as 1.0 and lose their order.
        scores = rows[:, 0].astype(np.float64)
        return {"score": activate(scores, "none" if self._is_activated else "sigmoid")}


def _declared(config: Config, wrapper: Wrapper) -> Activation:
    """In the order in which sentence-transformers looks."""
    name = str(
        wrapper.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
        or "torch.nn.Sigmoid"
    )
    found = _ACTIVATIONS.get(name.rpartition(".")[2])
    if not (found and name.startswith("torch.")):
        raise LoadError(
            f"rerank cannot apply the activation {name!r}: set `activation`"
        )
    return found
