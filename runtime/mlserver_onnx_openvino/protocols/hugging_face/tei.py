"""The routes of text-embeddings-inference."""

import importlib.metadata
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...core.errors import InvalidRequest, RequestError
from ...core.messages import InferRequest, InferResult, RequestBody
from ...core.strings import encoded
from ...core.tensors import Array, Tensors
from ...tasks.requests import EmbeddingRequest, RerankRequest
from ...tasks.support.text_task import MAX_TEXTS
from ..codec import RestBody
from ..cohere import Documents, RankingCodec, RerankBody
from ..interface import ModelInterface
from ..json_body import dumps
from ..openai.base import (
    SOME,
    Body,
    NumbersCodec,
    OpenAiCodec,
    TextsOrIds,
    check_finite,
)
from .errors import error_body
from .exchanges import ranked_labels

# The word that `/info` has for each task.
MODEL_TYPES = {
    "text_embedding": "embedding",
    "rerank": "reranker",
    "text_classification": "classifier",
    "zero_shot_classification": "classifier",
}


def _without_capital(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


# A text is cut where its tokenizer says, which is nearly always at the right.
_Direction = Annotated[Literal["right"], BeforeValidator(_without_capital)]


class TeiEmbedBody(Body):
    inputs: TextsOrIds
    normalize: bool = True
    truncation_direction: _Direction = "right"
    encoding_format: Literal["float"] = "float"


class TeiEmbedCodec(NumbersCodec[TeiEmbedBody]):
    tasks = ("text_embedding",)
    body_type = TeiEmbedBody
    summary = "Vectors for texts"
    example = {"inputs": "A cat sleeps."}

    def error_body(self, error: RequestError) -> bytes:
        return error_body(error)

    def _own_parameters(self) -> dict[str, Any]:
        return {"normalize": self._body.normalize}

    def _read(self) -> tuple[RequestBody, int]:
        return EmbeddingRequest(self._body.inputs), len(self._body.inputs)

    def _write(self, model: str, values: Array, tokens: int) -> Array:
        return values


class EitherRerankBody(RerankBody):
    """vLLM has the same path, with `documents` in place of `texts`."""

    documents: Documents = Field([])
    return_documents: bool = True
    texts: Annotated[list[str], SOME, Field(max_length=MAX_TEXTS)] = Field([])
    return_text: bool = False
    raw_scores: bool = False
    truncation_direction: _Direction = "right"


class EitherRerankCodec(RankingCodec[EitherRerankBody]):
    """The reply has the shape of the server whose key the request has."""

    body_type = EitherRerankBody
    summary = "`texts`, or vLLM's `documents`, by their relevance to a query"
    example = {"query": "Where do cats sleep?", "texts": ["At noon.", "In the sun."]}
    _is_for_vllm = False

    def _parse(self, data: bytes) -> dict[str, Any]:
        values = super()._parse(data)
        self._is_for_vllm = values.get("documents") is not None
        if self._is_for_vllm == (values.get("texts") is not None):
            raise InvalidRequest("expected either `texts` or `documents`")
        return values

    def error_body(self, error: RequestError) -> bytes:
        return super().error_body(error) if self._is_for_vllm else error_body(error)

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        texts = body.texts or [document.text for document in body.documents]
        return RerankRequest([body.query], texts, body.raw_scores), len(texts)

    def _write(self, model: str, values: Array, tokens: int) -> Any:
        if self._is_for_vllm:
            return super()._write(model, values, tokens)
        ranks: list[dict[str, Any]] = []
        for index in self._ranking(values):
            ranks.append({"index": index, "score": float(values[index])})
            if self._body.return_text:
                ranks[-1]["text"] = self._body.texts[index]
        return ranks


_TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]


class PredictBody(Body):
    inputs: str | _TextOrPair | Annotated[list[_TextOrPair], SOME] = Field(
        description='a text, a pair, or a batch such as [["a"], ["b"]]'
    )
    raw_scores: bool = False
    truncation_direction: _Direction = "right"

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and isinstance(self.inputs[0], list)

    @property
    def rows(self) -> list[Any]:
        if isinstance(self.inputs, str):
            return [[self.inputs]]
        return self.inputs if self.is_batch else [self.inputs]


class PredictCodec(OpenAiCodec[PredictBody]):
    tasks = ("text_classification", "zero_shot_classification")
    body_type = PredictBody
    summary = "The labels of texts or pairs, best first"
    example = {"inputs": "I like this film."}

    def error_body(self, error: RequestError) -> bytes:
        return error_body(error)

    def _own_parameters(self) -> dict[str, Any]:
        return {"function_to_apply": "none"} if self._body.raw_scores else {}

    def _read(self) -> tuple[Tensors, int]:
        rows = self._body.rows
        if len(set(map(len, rows))) > 1:
            raise InvalidRequest(
                "parameter 'inputs': expected only texts or only pairs"
            )
        columns = map(encoded, zip(*rows, strict=True))
        return dict(zip(("text_input", "text_pair"), columns, strict=False)), len(rows)

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        """The two tasks have different types for their parameters."""
        request = super().decode(model, deadline, inline)
        assert self._parameters
        request.parameters = self._parameters.model_dump(exclude_unset=True)
        request.checked_parameters = None
        return request

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        check_finite(result.outputs)
        rows = ranked_labels(result.outputs)
        return dumps(rows if self._body.is_batch else rows[0]), None


def describe(model: ModelInterface) -> dict[str, Any]:
    """The reply of `/info`."""
    task = model.info.task
    assert task
    return {
        "model_id": model.name,
        "model_sha": None,
        "model_dtype": model.info.placement.precision,
        "served_model_name": model.name,
        "model_type": {MODEL_TYPES[task.name]: {}},
        "max_input_length": task.max_length,
        "max_client_batch_size": MAX_TEXTS,
        "version": importlib.metadata.version("mlserver-onnx-openvino"),
    }
