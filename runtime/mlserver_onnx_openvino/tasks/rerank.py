"""`rerank`: a query and documents in, a cross-encoder's score for each document out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from ..config.hub.model_config import Activation, Config
from ..config.hub.sentence import Wrapper, read_modules, read_wrapper
from ..core.errors import InvalidRequest, LoadError
from ..core.messages import InferRequest
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec
from ..scheduling.tokens import Text
from .agreement import Measure
from .base import TaskModel, choose_output
from .detection import ModelMetadata
from .requests import RerankRequest
from .support.scores import activate
from .support.text_task import MAX_TEXTS, TextOptions, TextParameters, TextTask

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": "sigmoid", "Identity": "none"}


# Cohere's default.
_DEFAULT_DOCUMENT_TOKENS = 4096
_MAX_DOCUMENT_TOKENS = 1 << 17
# Two windows share this many tokens, so that no sentence of usual length is only cut.
_OVERLAP = 64


class _Options(TextOptions):
    activation: Literal["sigmoid", "none"] | None = None


class _Parameters(TextParameters):
    max_tokens_per_doc: Annotated[int, Field(ge=1, le=_MAX_DOCUMENT_TOKENS)] | None = (
        None
    )


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _Pair(Text):
    """The query with a document, or with one window of it."""

    document: int


class _Scored(NamedTuple):
    pair: _Pair
    score: Array


def _same_order(expected: Tensors, actual: Tensors) -> Array:
    """Returns whether each two documents keep the order that the original gave."""
    a, b = (np.subtract.outer(x["score"], x["score"]) for x in (expected, actual))
    return np.asarray(b[a > 0] > 0)


class Rerank(TextTask):
    name = "rerank"
    options_type = _Options
    parameters_type = _Parameters
    measure = Measure("same rank order", _same_order)
    inputs = (
        TensorSpec("query", "BYTES", (1,)),
        TensorSpec("documents", "BYTES", (-1,)),
    )
    outputs = (TensorSpec("score", "FP32", (-1,)),)

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        if not metadata.scores_texts:
            return False
        width = metadata.outputs["logits"][1]
        config = metadata.config
        is_one_score = width == 1 or (width == -1 and len(config.id2label) == 1)
        return is_one_score and (
            metadata.model_type == "CrossEncoder" or _looks_like_reranker(config)
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        wrapper = read_wrapper(model.folders)
        modules = read_modules(model.folders)
        if modules.unsupported or modules.pooling or wrapper.default_prompt_name:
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
        # None means that a long document is scored in windows.
        self._truncate = (
            options.truncate if "truncate" in options.model_fields_set else None
        )
        self._is_activated = output.name in model.plan.probability_outputs
        self._activation = options.activation or (
            "none" if self._is_activated else _declared(self.config, wrapper)
        )

    def preprocess(
        self, request: InferRequest, parameters: _Parameters
    ) -> Iterator[Text]:
        documents: Array | Sequence[str]
        if isinstance(request.body, RerankRequest):
            queries = request.body.queries
            documents = request.body.documents
        else:
            queries = decoded(request.inputs["query"], "query")
            documents = request.inputs["documents"]
        if not 1 <= len(documents) <= MAX_TEXTS:
            raise InvalidRequest(
                f"input 'documents': expected 1 to {MAX_TEXTS} texts, "
                f"got {len(documents)}"
            )
        for count, pair in enumerate(self._pairs(queries, documents, parameters)):
            if count == MAX_TEXTS:
                raise InvalidRequest(
                    f"the documents have over {MAX_TEXTS} windows: send fewer at a "
                    "time, or lower `max_tokens_per_doc`"
                )
            yield pair

    def _pairs(
        self,
        queries: Sequence[str],
        documents: Array | Sequence[str],
        parameters: _Parameters,
    ) -> Iterator[_Pair]:
        truncate = parameters.asks_to_cut
        if truncate is None:
            truncate = self._truncate
        limit = parameters.max_tokens_per_doc
        if truncate is None:
            limit = limit or max(_DEFAULT_DOCUMENT_TOKENS, self.tokens.max_length)
        for number in range(len(documents)):
            if number < len(queries):
                query = queries[number]
                (query_ids,) = self.tokens.tokenise([query])
            (text,) = decoded(documents[number : number + 1], "documents")
            (all_ids,) = self.tokens.tokenise([text], limit or 0)
            ids = self.tokens.cut(all_ids, limit) if limit else all_ids
            sources = (query, text) if len(ids) == len(all_ids) else ()
            windows = self._windows(ids, len(query_ids)) if truncate is None else [ids]
            for window in windows:
                parts = (query_ids, window), sources
                pair = self.assemble("documents", number, parameters, parts)
                yield _Pair(pair.ids, pair.types, document=number)

    def _windows(self, ids: Sequence[int], query_length: int) -> list[Sequence[int]]:
        """With a query that leaves too little room, the whole pair gets its error."""
        length = self.tokens.max_length
        room = length - self.tokens.special_count(2) - query_length
        if len(ids) <= room or room < max(length // 4, 1):
            return [ids]
        overlap = min(_OVERLAP, room // 4)
        starts = range(0, len(ids) - overlap, room - overlap)
        return [ids[start : start + room] for start in starts]

    def split(self, outputs: Tensors, items: Sequence[_Pair]) -> list[_Scored]:
        scores = outputs[self._output][: len(items)].reshape(len(items), 1)
        return list(map(_Scored, items, scores))

    def numbers_of(self, result: _Scored) -> Array:
        return result.score

    def postprocess(
        self, results: Sequence[_Scored], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        documents = [result.pair.document for result in results]
        window_scores = np.concatenate([result.score for result in results])
        scores = np.full(documents[-1] + 1, -np.inf, np.float32)
        np.maximum.at(scores, documents, window_scores)
        if not isinstance(request.body, RerankRequest):
            return {"score": activate(scores, self._activation)}
        # In FP32, the best documents would all come out as 1.0 and lose their order.
        scores = scores.astype(np.float64)
        is_final = self._is_activated or request.body.wants_logits
        return {"score": activate(scores, "none" if is_final else "sigmoid")}


def _declared(config: Config, wrapper: Wrapper) -> Activation:
    """Returns the declared activation, looking where sentence-transformers does."""
    name = str(
        wrapper.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
        or "torch.nn.Sigmoid"
    )
    activation = _ACTIVATIONS.get(name.rpartition(".")[2])
    if not (activation and name.startswith("torch.")):
        raise LoadError(
            f"rerank cannot apply the activation {name!r}: set `activation`"
        )
    return activation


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
