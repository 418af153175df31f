"""What the routes share that serve a task, and whose body names the model.

Their errors have OpenAI's shape, unless a protocol has its own.
"""

import abc
import functools
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field

from ...core.errors import InvalidRequest, RequestError
from ...core.messages import InferRequest, InferResult, RequestBody
from ...core.parameters import Parameters
from ...core.tensors import Array, Tensors, listed
from ...tasks.registry import TASKS
from ..codec import INLINE_BYTES, HttpCodec, RestBody
from ..interface import ModelInterface
from ..json_body import dumps, parse_object

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# A Python object for a text or a token id takes this much beyond its content.
_BYTES_PER_VALUE = 48


def _as_rows(value: Any) -> Any:
    is_one = isinstance(value, list) and value and type(value[0]) is int
    return [value] if is_one or isinstance(value, str) else value


SOME = Field(min_length=1, fail_fast=True)
Texts = Annotated[list[str], SOME, BeforeValidator(_as_rows, str | list[str])]
TextsOrIds = Annotated[
    Annotated[list[str], SOME] | Annotated[list[Annotated[list[int], SOME]], SOME],
    BeforeValidator(_as_rows, str | list[str] | list[int] | list[list[int]]),
    Field(description="a text, texts, token ids or lists of token ids"),
]


class Body(Parameters):
    """The keys of a route.

    Other keys are refused, as they might be meant to change the answer.
    """

    # A body may also have the parameters of its task, except for these.
    withheld: ClassVar[Collection[str]] = ()
    # These keys are accepted, and never change an answer.
    ignored: ClassVar[Collection[str]] = ()

    model: str = ""

    @property
    def is_stream(self) -> bool:
        return getattr(self, "stream", False)


_Body = TypeVar("_Body", bound=Body)


class OpenAiCodec(HttpCodec, Generic[_Body]):
    """Call `open` before `decode`, as it is the body that names the model."""

    # The route serves the models that have one of these tasks.
    tasks: ClassVar[tuple[str, ...]]
    body_type: type[_Body]
    # For the OpenAPI document: what the route does, and a body that works.
    summary: ClassVar[str]
    example: ClassVar[Mapping[str, Any]]
    # `content_type` is the request's header, and `body_format` is for the OpenAPI
    # document.
    content_type = b""
    _parameters: Parameters | None = None
    body_format: ClassVar[str] = "application/json"

    @classmethod
    @functools.cache
    def task_keys(cls) -> frozenset[str]:
        """The keys of a body that are parameters of the route's task."""
        body_type = cls.body_type
        accepted = TASKS[cls.tasks[0]].accepted_parameters()
        return accepted.difference(body_type.model_fields, body_type.withheld)

    def open(self, data: bytes) -> str:
        """Parses and checks the body. Returns the model that it names, if any."""
        parsed = self._parse(data)
        values = {key: value for key, value in parsed.items() if value is not None}
        task_keys = self.task_keys()
        known = {*self.body_type.model_fields, *self.body_type.ignored}
        refuse_unsupported(values.keys() - task_keys - known)
        self.is_small = len(data) <= INLINE_BYTES
        self._size = len(data)
        self._body = self.body_type.parse(values)
        self.is_stream = self._body.is_stream
        parameters = {key: values[key] for key in values.keys() & task_keys}
        parameters |= self._own_parameters()
        self._parameters = TASKS[self.tasks[0]].parameters_type.parse(parameters)
        return self._body.model

    def error_body(self, error: RequestError) -> bytes:
        return dumps(error_message(error))

    def _own_parameters(self) -> dict[str, Any]:
        """The task's parameters that the body has under other names."""
        return {}

    def _parse(self, data: bytes) -> dict[str, Any]:
        return parse_object(data)

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        body, count = self._read()
        size = self._size + _BYTES_PER_VALUE * count
        request = InferRequest(self.id, {}, {}, False, deadline, size)
        request.checked_parameters = self._parameters
        if isinstance(body, RequestBody):
            request.body = body
        else:
            request.inputs = body
        return request

    @abc.abstractmethod
    def _read(self) -> tuple[RequestBody | Tensors, int]:
        """Returns the request or the task's inputs, and how many texts there are."""


class NumbersCodec(OpenAiCodec[_Body]):
    """The codec for a task whose only output holds floats."""

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        (values,) = result.outputs.values()
        check_finite(result.outputs)
        return dumps(self._write(model.name, values, result.tokens)), None

    @abc.abstractmethod
    def _write(self, model: str, values: Array, tokens: int) -> Any: ...


def refuse_unsupported(keys: Collection[str]) -> None:
    if keys:
        raise InvalidRequest(f"this server does not support {listed(sorted(keys))}")


def check_finite(outputs: Tensors) -> None:
    for values in outputs.values():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise RequestError("the model gave NaN or infinity, which JSON cannot hold")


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
