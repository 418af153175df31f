"""What a protocol knows about the model that a request is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.model_info import ModelInfo


@dataclass(frozen=True)
class ContentTypes:
    """The content types that a model's settings choose for requests that name none."""

    model: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    # The order in which a DataFrame's columns fill a single input.
    columns: Sequence[str] | None = None


@dataclass(eq=False)
class ModelInterface:
    """One loaded version of a model, as its callers see it. Any thread may use it."""

    name: str
    version: str | None
    info: ModelInfo
    content_types: ContentTypes
    # A subclass with its own `predict` may read parameters that we do not know.
    takes_any_parameter: bool = False
    # A protocol may keep what it has worked out for this model here, under its own key.
    caches: dict[object, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process starts with empty caches."""
        return vars(self) | {"caches": {}}
