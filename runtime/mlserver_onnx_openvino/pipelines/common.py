"""What the built-in pipelines share: choosing an output, reading parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import InvalidRequest, LoadError
from ..core.tensors import TensorSpec, listed


def choose_output(outputs: Sequence[TensorSpec], name: str | None) -> TensorSpec:
    """The output that the `output` option names, or else the first."""
    for spec in outputs:
        if name in (None, spec.name):
            return spec
    raise LoadError(
        f"pipeline.output: expected one of {listed(s.name for s in outputs)}, "
        f"got {name!r}"
    )


def whole_number(parameters: Mapping[str, Any], key: str, default: int) -> int:
    value = parameters.get(key)
    if value is None:
        return default
    if type(value) is not int or value < 1:
        raise InvalidRequest(
            f"parameter {key!r}: expected a whole number from 1 up, got {value!r:.40}"
        )
    return value
