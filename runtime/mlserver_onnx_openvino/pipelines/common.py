"""What the built-in pipelines share: their base, outputs and parameters."""

from collections.abc import Sequence

from ..core.errors import LoadError
from ..core.tensors import TensorSpec, listed
from ..engine.plan import ExecutionPlan
from .base import Pipeline


class BuiltIn(Pipeline):
    """One of our own pipelines, which knows more of its graph than a user's does."""

    # From `load` on.
    plan: ExecutionPlan
    optional_inputs: Sequence[TensorSpec] = ()
    # Where texts are cut, if it takes any.
    max_length: int | None = None


def choose_output(
    outputs: Sequence[TensorSpec], name: str | None, *usual: str
) -> TensorSpec:
    """The output that the `output` option names, or a `usual` one, or the first."""
    names = [spec.name for spec in outputs]
    name = name or next(filter(names.__contains__, usual), None)
    for spec in outputs:
        if name in (None, spec.name):
            return spec
    raise LoadError(
        f"pipeline.output: expected one of {listed(s.name for s in outputs)}, "
        f"got {name!r}"
    )
