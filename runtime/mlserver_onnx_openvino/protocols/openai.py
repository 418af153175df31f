"""What the routes share whose body names the model, and OpenAI's embeddings."""

import abc
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field

from np_gzip_core.streams import to_base64

from ..core.errors import InvalidRequest, RequestError
from ..core.messages import InferRequest, InferResult
from ..core.parameters import Parameters
from ..core.requests import EmbeddingRequest, RequestBody
from ..core.tensors import Array, listed
from .codec import MessageCodec, ModelInterface
from .json_body import parse_object
from .rest_codec import RestBody
from .v2_request import INLINE_BYTES
from .v2_rest import dumps

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# What a Python object for a text, or for a token id, takes beyond its content.
_BYTES_A_VALUE = 48


def _as_rows(value: Any) -> Any:
    is_one = isinstance(value, list) and value and type(value[0]) is int
    return [value] if is_one or isinstance(value, str) else value


SOME = Field(min_length=1, fail_fast=True)
TextsOrIds = Annotated[
    Annotated[list[str], SOME] | Annotated[list[Annotated[list[int], SOME]], SOME],
    BeforeValidator(_as_rows, str | list[str] | list[int] | list[list[int]]),
    Field(description="a text, texts, token ids or lists of token ids"),
]


class Body(Parameters):
    """The keys of a route. Any other might be meant to change the answer."""

    # Further keys, which the task checks; and those that never change an answer.
    passed_on: ClassVar[Collection[str]] = ()
    ignored: ClassVar[Collection[str]] = ()

    model: str = ""


_Body = TypeVar("_Body", bound=Body)


class OpenAiCodec(MessageCodec[RestBody], Generic[_Body]):
    """Call `open` before `decode`, as it is the body that names the model."""

    # The pipeline types that answer.
    tasks: ClassVar[tuple[str, ...]]
    body_type: type[_Body]
    # That of the request, and that which its body has in the OpenAPI document.
    content_type = b""
    body_format: ClassVar[str] = "application/json"

    def open(self, data: bytes) -> str:
        """Parse the body, and return the model that it names, if any."""
        given = {k: v for k, v in self._parse(data).items() if v is not None}
        kind = self.body_type
        known = {*kind.model_fields, *kind.passed_on, *kind.ignored}
        if unknown := sorted(given.keys() - known):
            raise InvalidRequest(f"this server does not support {listed(unknown)}")
        self.is_small = len(data) <= INLINE_BYTES
        self._size = len(data)
        self._body = kind.parse(given)
        self._parameters = {
            key: value
            for key, value in given.items()
            if key in kind.passed_on and key not in kind.model_fields
        }
        return self._body.model

    def _parse(self, data: bytes) -> dict[str, Any]:
        return parse_object(data)

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        body, count = self._read()
        size = self._size + _BYTES_A_VALUE * count
        return InferRequest(self.id, {}, self._parameters, False, deadline, size, body)

    @abc.abstractmethod
    def _read(self) -> tuple[RequestBody, int]:
        """The request, and how many texts it has."""


class NumbersCodec(OpenAiCodec[_Body]):
    """For a task whose one output holds floats."""

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        (values,) = result.outputs.values()
        if not np.isfinite(values).all():
            raise RequestError("the model gave NaN or infinity, which JSON cannot hold")
        return dumps(self._write(model.name, values, result.tokens)), None

    @abc.abstractmethod
    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]: ...


class EmbeddingsBody(Body):
    passed_on = ("dimensions", "truncate", "prompt_name")
    ignored = ("user",)

    input: TextsOrIds
    encoding_format: Literal["float", "base64"] = "float"


class EmbeddingsCodec(NumbersCodec[EmbeddingsBody]):
    tasks = ("text_embedding",)
    body_type = EmbeddingsBody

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


def error_message(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, kind)
    return {
        "error": {
            "message": error.as_text(),
            "type": kind,
            "param": None,
            "code": error.code or error.reason,
        }
    }
