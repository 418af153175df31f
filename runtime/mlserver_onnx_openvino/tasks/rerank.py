"""`rerank`: a query and documents in, a cross-encoder's score for each document out."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from ..config.hub.model_config import Activation, Config
from ..config.hub.sentence import Wrapper, read_modules, read_wrapper
from ..core.errors import LoadError
from ..core.messages import InferRequest
from ..core.requests import RerankRequest
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec
from ..scheduling.tokens import Text
from .base import TaskModel, choose_output
from .support.agreement import Measure
from .support.detection import Clues
from .support.scores import activate
from .support.text_task import Parts, TextOptions, TextParameters, TextTask

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": "sigmoid", "Identity": "none"}


class _Options(TextOptions):
    activation: Literal["sigmoid", "none"] | None = None
    # Cohere's API cuts documents too.
    truncate: bool = True


class _Parameters(TextParameters):
    max_tokens_per_doc: PositiveInt | None = None


def _same_order(wanted: Tensors, got: Tensors) -> Array:
    """Of each two documents that the original tells apart."""
    a, b = (np.subtract.outer(x["score"], x["score"]) for x in (wanted, got))
    return np.asarray(b[a > 0] > 0)


class Rerank(TextTask):
    name, options_type, parameters_type = "rerank", _Options, _Parameters
    measure = Measure("same rank order", _same_order)
    inputs = (
        TensorSpec("query", "BYTES", (1,)),
        TensorSpec("documents", "BYTES", (-1,)),
    )
    outputs = (TensorSpec("score", "FP32", (-1,)),)

    @staticmethod
    def detect(clues: Clues) -> bool:
        if not clues.scores_texts:
            return False
        width, config = clues.outputs["logits"][1], clues.config
        is_one_score = width == 1 or (width == -1 and len(config.id2label) == 1)
        return is_one_score and (
            clues.model_type == "CrossEncoder" or _looks_like_reranker(config)
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        wrapper, modules = read_wrapper(model.folders), read_modules(model.folders)
        if modules.lacked or modules.pooling or wrapper.default_prompt_name:
            raise LoadError(
                "rerank cannot apply a default prompt, or a module after the model"
            )
        super().__init__(options, model)
        output = choose_output(model, options.output, "logits")
        if list(output.shape or ())[1:] not in ([], [1]):
            raise LoadError(
                f"rerank: expected one score for each pair in output {output.name!r}, "
                f"got shape {output.shape}. Use the pipeline text_classification"
            )
        self._output = output.name
        self._is_activated = output.name in model.plan.probability_outputs
        self._activation = options.activation or (
            "none" if self._is_activated else _declared(self.config, wrapper)
        )

    def preprocess(
        self, request: InferRequest, parameters: _Parameters
    ) -> Iterator[Text]:
        most, body = parameters.max_tokens_per_doc, request.body
        documents: Array | Sequence[str]
        if isinstance(body, RerankRequest):
            asked, documents = body.query, body.documents
        else:
            (asked,) = decoded(request.inputs["query"], "query")
            documents = request.inputs["documents"]
        (query,) = self.tokens.tokenise([asked])

        def parts_of(group: slice) -> Iterator[Parts]:
            found = decoded(documents[group], "documents")
            for text, ids in zip(found, self.tokens.tokenise(found), strict=True):
                yield (query, ids[:most]), () if most else (asked, text)

        return self.assembled("documents", len(documents), parameters, parts_of)

    def split(self, outputs: Tensors, items: Sequence[Text]) -> list[Array]:
        return list(outputs[self._output][: len(items)].reshape(len(items), 1))

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        scores = np.concatenate(results).astype(np.float32)
        if not isinstance(request.body, RerankRequest):
            return {"score": activate(scores, self._activation)}
        # In FP32, the best documents would all come out as 1.0 and lose their order.
        scores = scores.astype(np.float64)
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


def _looks_like_reranker(config: Config) -> bool:
    """A classifier of one class has named it, or states its kind of problem."""
    if config.sentence_transformers or config.sbert_ce_default_activation_function:
        return True
    is_named = any(
        not re.fullmatch(r"LABEL_\d+", str(x)) for x in config.id2label.values()
    )
    return not is_named and config.problem_type not in (
        "multi_label_classification",
        "regression",
    )


TASK = Rerank
