"""A model's `parameters.extra`, typed and checked."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from ..core.errors import LoadError, unknown_key
from ..core.validation import describe_invalid


def no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


_Number = BeforeValidator(no_boolean)
Count = Annotated[int, _Number, Field(ge=1)]


class Options(BaseModel):
    """Options in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Latest(Options):
    latest: Count


class ModelOptions(Options):
    device: str = "CPU"
    precision: Annotated[Literal["f32", "bf16", "f16"], BeforeValidator(_lower)] = "f32"
    optimize_for: Annotated[
        Literal["throughput", "latency"], BeforeValidator(_lower)
    ] = "throughput"
    threads: Annotated[Count, Field(le=1024)] | None = None
    instances: Annotated[Count, Field(le=1024)] | None = None
    fallback: bool = True
    verify: bool = True
    max_queue: Annotated[int, _Number, Field(ge=0)] = 1024
    timeout: Annotated[float, _Number, Field(gt=0, le=86400)] = 30
    isolation: Annotated[
        Literal["auto", "process", "none"], BeforeValidator(_lower)
    ] = "auto"
    max_run_seconds: Annotated[float, _Number, Field(gt=0)] | None = None
    max_memory_bytes: Count | None = None
    max_batch_tokens: Count = 512
    native_operators: bool | Literal["avx2"] = True
    pipeline: dict[str, Any] | None = None
    versions: Literal["all"] | Latest | list[str] = "all"
    aliases: list[Annotated[str, Field(min_length=1)]] | None = None
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    log_requests: bool = False

    # The keys of mlserver-onnx.
    providers: Annotated[list[str], Field(min_length=1)] | None = None
    provider_options: dict[str, Any] | list[dict[str, Any]] | None = None
    session_options: dict[str, Any] | None = None
    session_config_entries: dict[str, Any] | None = None
    run_options: dict[str, Any] | None = None

    @property
    def chosen_pipeline(self) -> dict[str, Any] | None:
        """Returns `pipeline` if it names a task, and so overrules the model's files."""
        return self.pipeline if self.pipeline and "type" in self.pipeline else None

    @property
    def detected_task_options(self) -> dict[str, Any]:
        """A `pipeline` without a `type` has options for the task that the files say."""
        return {} if self.chosen_pipeline else self.pipeline or {}

    @field_validator("device", mode="before")
    @classmethod
    def _known_device(cls, value: object) -> str:
        name = str(value).upper()
        if not re.fullmatch(r"CPU|(GPU|NPU)(\.[0-9]+)?", name):
            raise ValueError("expected CPU, GPU, NPU or a numbered one, such as GPU.1")
        return name

    @field_validator("versions", mode="before")
    @classmethod
    def _policy(cls, value: object) -> object:
        if isinstance(value, list) and value:
            return [str(version) for version in value]
        if value == "all" or (isinstance(value, dict) and value.keys() == {"latest"}):
            return value
        raise ValueError('expected "all", {"latest": N} or a list of versions')

    @field_validator("columns")
    @classmethod
    def _distinct(cls, value: list[str] | None) -> list[str] | None:
        if value and len(set(value)) < len(value):
            raise ValueError("expected each column once")
        return value

    @field_validator("pipeline")
    @classmethod
    def _valid_pipeline(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value is not None and not isinstance(value.get("type", ""), str):
            raise ValueError('expected a "type": a built-in name or module.Class')
        if value and value.get("type") == "image_classification" and "softmax" in value:
            # Version 1 of the settings had this flag, which `activation` has replaced.
            value = dict(value)
            if (flag := value.pop("softmax")) not in (None, "auto"):
                named = "softmax" if TypeAdapter(bool).validate_python(flag) else "none"
                value["activation"] = value.get("activation") or named
        return value


_Options = TypeVar("_Options", bound=Options)


def parse_options(
    kind: type[_Options],
    values: Mapping[str, Any] | None,
    place: str = "parameters.extra",
) -> _Options:
    for key in values or {}:
        if key not in kind.model_fields:
            raise LoadError(unknown_key(place, key, kind.model_fields))
    present = {key: value for key, value in (values or {}).items() if value is not None}
    try:
        return kind.model_validate(present)
    except ValidationError as error:
        raise LoadError(describe_invalid(error, place)) from None
