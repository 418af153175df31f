"""What the built-in pipelines share: their base, outputs and parameters."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import LoadError
from ..core.tensors import Tensors, TensorSpec, listed
from ..engine.plan import ExecutionPlan
from ..engine.sessions import Run
from .base import Pipeline

# The parameter that says where in its request a piece starts, for error messages.
FIRST_ROW = "_first_row"


class BuiltIn(Pipeline):
    """One of our own pipelines, which knows more of its graph than a user's does."""

    # From `load` on.
    plan: ExecutionPlan
    # No setting chose it, so it may assume nothing that the files do not say.
    is_detected: bool
    optional_inputs: Sequence[TensorSpec] = ()
    # The request parameters that it reads, or refuses in its own words.
    parameters: frozenset[str]
    # The most tokens of a text, if it takes any.
    max_length: int | None = None


class LoopTask(BuiltIn, abc.ABC):
    """A pipeline around a graph that holds its own decoding loop."""

    @abc.abstractmethod
    def try_graph(self, run: Run) -> None:
        """Called once after `load`, to find out what only a run can show."""

    @abc.abstractmethod
    def groups(self, inputs: Tensors, parameters: Mapping[str, Any]) -> list[list[int]]:
        """The rows of a request that may share a run."""


class PictureTask(BuiltIn, abc.ABC):
    """A pipeline with the input `image`, and a row of each output for each picture."""

    @abc.abstractmethod
    def pictures_a_run(self, count: int) -> int | None:
        """The number that the graph fixes. It refuses a wrong `count` in all."""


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
