"""OpenAI's `/embeddings`."""

from typing import Any, Literal

from np_gzip_core.streams import to_base64

from ...core.messages import RequestBody
from ...core.tensors import Array
from ...tasks.requests import EmbeddingRequest
from .base import Body, NumbersCodec, TextsOrIds


class EmbeddingsBody(Body):
    ignored = ("user",)

    input: TextsOrIds
    encoding_format: Literal["float", "base64"] = "float"


class EmbeddingsCodec(NumbersCodec[EmbeddingsBody]):
    tasks = ("text_embedding",)
    body_type = EmbeddingsBody
    summary = "Vectors for texts"
    example = {"input": "A cat sleeps."}

    def _read(self) -> tuple[RequestBody, int]:
        return EmbeddingRequest(self._body.input), len(self._body.input)

    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]:
        is_packed = self._body.encoding_format == "base64"
        vectors = (to_base64(row.tobytes()) if is_packed else row for row in values)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ],
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
