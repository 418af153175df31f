"""Finds how small a request can be before it is invalid, or empties some tensor.

OpenVINO answers some requests whose shapes are invalid, and it crashes on some empty
tensors. Sizes inside a graph grow with those of its inputs, so the trouble is with
small ones: an image below the size of a window, or a text with nothing after its first
token.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core.tensors import Tensors
from ..engine.guards import Guards
from ..engine.sessions import Run, RunFailure
from ..graph.index import Graph
from .dimensions import FreeDimensions, Sizes
from .probes import Probe, ProbeGenerator
from .tracing import Tracer

_STEP = 8


class LeastShapes:
    def __init__(
        self,
        dimensions: FreeDimensions,
        generator: ProbeGenerator,
        watched: set[str],
        runs: tuple[Run, Tracer],
    ) -> None:
        """`watched` are the tensors that must not be empty."""
        self._dimensions = dimensions
        self._generator = generator
        self._watched = watched
        self._cpu, self._tracer = runs
        self._saw_empty = False
        self._least: Sizes = {}

    def search(self, probes: Sequence[Probe], guards: Guards) -> list[Probe]:
        """Note the least shapes in `guards`. Returns any new probes that have them."""
        first, last = (
            self._dimensions.sizes_of(probe.inputs) for probe in (probes[0], probes[-1])
        )
        if not first:
            return []
        least = dict.fromkeys(first, 1)
        if not self._is_valid(least):
            # Some tensors are always empty, such as the end of a shape that has none.
            self._watched -= self._empty_tensors(last) or set()
            self._saw_empty = False
            least = self._lowered(first if self._is_valid(first) else last)
        self._least = least
        guards.empties_below_least = self._saw_empty
        entries = self._dimensions.entries
        guards.least_shapes = {
            name: shape
            for name, shape in zip(entries, self._dimensions.shapes(least), strict=True)
            if any(least.get(entry, 1) > 1 for entry in entries[name])
        }
        if least == first:
            return []
        extreme_probes = self._generator.in_styles(
            self._cpu, self._dimensions.shapes(least), is_first=False
        )
        return [replace(probe, is_extreme=True) for probe in extreme_probes]

    def invalid_neighbours(self) -> Iterator[Tensors]:
        """Yields requests just above the least shapes that the CPU provider refuses."""
        for entry, size in self._least.items():
            # A stride can hide one step, but hardly both.
            for larger in (size + 1, size + _STEP):
                inputs = self._dimensions.request(self._least | {entry: larger})
                try:
                    self._cpu(inputs)
                except RunFailure:
                    yield inputs
                    break

    def _lowered(self, sizes: Sizes) -> Sizes:
        sizes = dict(sizes)
        for entry in sizes:
            # A binary search, which tries 1 first as that is by far the likeliest.
            invalid = 0
            size = 1
            while invalid + 1 < sizes[entry]:
                if self._is_valid(sizes | {entry: size}):
                    sizes[entry] = size
                else:
                    invalid = size
                size = (invalid + sizes[entry]) // 2
        return sizes

    def _is_valid(self, sizes: Sizes) -> bool:
        empty = self._empty_tensors(sizes)
        self._saw_empty |= bool(empty)
        return empty == set()

    def _empty_tensors(self, sizes: Sizes) -> set[str] | None:
        """Returns the watched tensors that are empty, or None if the request is
        invalid.
        """
        inputs = self._dimensions.request(sizes)
        with contextlib.suppress(RunFailure):
            if not self._watched:
                self._cpu(inputs)
                return set()
            shapes = self._tracer(inputs).shapes
            return {name for name in self._watched if 0 in shapes.get(name, ())}
        return None


def may_be_empty(graph: Graph) -> set[str]:
    """Returns the tensors that have a dimension which is neither fixed nor that of an
    input.
    """
    input_dimensions = {
        d for name in graph.inputs for d in graph.dimensions.get(name, ())
    }
    return {
        name
        for name in graph.varying - set(graph.inputs)
        if not all(
            size and (isinstance(size, int) or size in input_dimensions)
            for size in graph.dimensions.get(name, ("",))
        )
    }
