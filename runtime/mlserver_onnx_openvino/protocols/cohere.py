"""Cohere's rerank and embed routes: JSON to a typed request, and back."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from np_gzip_core.streams import to_base64

from ..core.errors import InvalidRequest
from ..core.messages import RequestBody
from ..core.parameters import Parameters
from ..core.tensors import Array
from ..tasks.requests import EmbeddingRequest, RerankRequest
from ..tasks.support.text_task import MAX_TEXTS
from .openai.base import SOME, Body, NumbersCodec
from .openai.chat_messages import TextPart

# Cohere's `int8` and `uint8` would need ranges from a calibration, which no model has.
_ENCODINGS: dict[str, Callable[[Array], Any]] = {
    "float": lambda rows: rows,
    "base64": lambda rows: [to_base64(row.tobytes()) for row in rows],
    "ubinary": lambda rows: np.packbits(rows > 0, axis=1),
    "binary": lambda rows: np.packbits(rows > 0, axis=1).astype(np.int16) - 128,
}


class _Document(Parameters):
    """A document. Only its text is ranked, but the reply has all of its fields."""

    model_config = ConfigDict(extra="allow")

    text: str


_AsDocument = BeforeValidator(
    lambda value: {"text": value} if isinstance(value, str) else value,
    str | dict[str, Any],
)


Documents = Annotated[
    list[Annotated[_Document, _AsDocument]], SOME, Field(max_length=MAX_TEXTS)
]


class RerankBody(Body):
    ignored = ("priority", "user")

    query: str
    documents: Documents
    # As in vLLM, 0 stands for all.
    top_n: NonNegativeInt = 0
    return_documents: bool = False


_RerankBody = TypeVar("_RerankBody", bound=RerankBody)


class RankingCodec(NumbersCodec[_RerankBody]):
    """Cohere's rerank, for any body that extends Cohere's."""

    tasks = ("rerank",)
    summary = "Documents in the order of their relevance to a query"
    example = {
        "query": "Where do cats sleep?",
        "documents": ["The bridge is closed.", "In the sun."],
    }

    def _read(self) -> tuple[RequestBody, int]:
        documents = [document.text for document in self._body.documents]
        return RerankRequest([self._body.query], documents), len(documents)

    def _ranking(self, scores: Array) -> list[int]:
        order: list[int] = np.argsort(-scores, kind="stable").tolist()
        return order[: self._body.top_n or None]

    def _write(self, model: str, values: Array, tokens: int) -> Any:
        results: list[dict[str, Any]] = []
        for index in self._ranking(values):
            results.append({"index": index, "relevance_score": float(values[index])})
            if self._body.return_documents:
                results[-1]["document"] = self._body.documents[index].model_dump()
        return {
            "id": self.id,
            "model": model,
            "results": results,
            "usage": {"total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }


class RerankCodec(RankingCodec[RerankBody]):
    body_type = RerankBody


class _Input(Parameters):
    content: Annotated[list[TextPart], SOME]


class EmbedBody(Body):
    withheld = ("dimensions", "prompt_name")
    ignored = ("priority",)

    texts: list[str] = Field([], fail_fast=True)
    inputs: list[_Input] = Field([], fail_fast=True)
    input_type: (
        Literal["search_document", "search_query", "classification", "clustering"]
        | None
    ) = None
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] = Field(
        [], max_length=len(_ENCODINGS)
    )
    truncate: Literal["NONE", "END"] | None = None
    output_dimension: PositiveInt | None = None


class EmbedCodec(NumbersCodec[EmbedBody]):
    """Cohere's `/v2/embed`.

    Version 1 replies with plain floats unless types are named.
    """

    tasks = ("text_embedding",)
    body_type = EmbedBody
    summary = "Vectors for texts"
    example = {"texts": ["A cat sleeps."]}
    _default_types: ClassVar[tuple[str, ...]] = ("float",)

    def _own_parameters(self) -> dict[str, Any]:
        truncate = self._body.truncate
        return {
            "truncate": None if truncate is None else truncate == "END",
            "dimensions": self._body.output_dimension,
        }

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        if bool(body.texts) == bool(body.inputs):
            raise InvalidRequest("expected either `texts` or `inputs`")
        joined = ("\n".join(part.text for part in each.content) for each in body.inputs)
        self._texts = body.texts or list(joined)
        return EmbeddingRequest(self._texts, body.input_type), len(self._texts)

    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]:
        types = self._body.embedding_types or self._default_types
        return {
            "id": self.id,
            "response_type": "embeddings_by_type" if types else "embeddings_floats",
            "embeddings": {name: _ENCODINGS[name](values) for name in types} or values,
            "texts": self._texts,
            "meta": {"tokens": {"input_tokens": tokens}},
        }


class FirstEmbedCodec(EmbedCodec):
    _default_types = ()
