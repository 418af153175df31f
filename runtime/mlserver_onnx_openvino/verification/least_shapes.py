"""Finds how small a request can be before it is invalid, or empties some tensor.

OpenVINO answers some requests whose shapes are invalid, and it crashes on some empty
tensors. Sizes inside a graph grow with those of its inputs, so the trouble is with
small ones: a picture below the size of a window, or a text with nothing after its first
token.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core.tensors import Signature, Tensors
from ..engine.guards import Guards
from ..engine.sessions import Run, RunFailure
from .graph.index import Graph
from .probes import Probe, ProbeGenerator, Style
from .tracing import Tracer

# The sizes of the free dimensions. Those of one name share an entry.
Sizes = dict[object, int]
_STEP = 8


class LeastShapes:
    def __init__(
        self,
        signature: Signature,
        generator: ProbeGenerator,
        watched: set[str],
        runs: tuple[Run, Tracer],
    ) -> None:
        """`watched` are the tensors that must not be empty."""
        self._specs, self._generator = signature.inputs, generator
        self._watched = watched
        self._cpu, self._tracer = runs
        self._saw_empty = False
        self._least: Sizes = {}
        # For each input and axis, its entry in `Sizes`, or None if its size is fixed.
        self._entries = [
            [
                (spec.dimension_names[axis] or (spec.name, axis)) if size < 0 else None
                for axis, size in enumerate(spec.shape or ())
            ]
            for spec in self._specs
        ]

    def search(self, probes: Sequence[Probe], guards: Guards) -> list[Probe]:
        """Note the least shapes in `guards`. Returns any new probes that have them."""
        first, last = (
            self._sizes_of(probe.inputs) for probe in (probes[0], probes[-1])
        )
        if not first:
            return []
        least = dict.fromkeys(first, 1)
        if not self._is_sound(least):
            # Some tensors are always empty, such as the end of a shape that has none.
            self._watched -= self._empty_tensors(last) or set()
            self._saw_empty = False
            least = self._lowered(first if self._is_sound(first) else last)
        self._least = least
        guards.empties_below_least = self._saw_empty
        guards.least_shapes = {
            spec.name: shape
            for spec, shape, entries in zip(
                self._specs, self._shapes(least), self._entries, strict=True
            )
            if any(least.get(entry, 1) > 1 for entry in entries)
        }
        if least == first:
            return []
        found = self._generator.in_styles(
            self._cpu, self._shapes(least), is_first=False
        )
        return [replace(probe, is_extreme=True) for probe in found]

    def invalid_neighbours(self) -> Iterator[Tensors]:
        """Requests just above the least shapes that the CPU provider refuses."""
        for entry, size in self._least.items():
            # A stride can hide one step, but hardly both.
            for larger in (size + 1, size + _STEP):
                inputs = self._request(self._least | {entry: larger})
                try:
                    self._cpu(inputs)
                except RunFailure:
                    yield inputs
                    break

    def _lowered(self, sizes: Sizes) -> Sizes:
        sizes = dict(sizes)
        for entry in sizes:
            # A binary search, which tries 1 first as that is by far the likeliest.
            unsound, size = 0, 1
            while unsound + 1 < sizes[entry]:
                if self._is_sound(sizes | {entry: size}):
                    sizes[entry] = size
                else:
                    unsound = size
                size = (unsound + sizes[entry]) // 2
        return sizes

    def _is_sound(self, sizes: Sizes) -> bool:
        empty = self._empty_tensors(sizes)
        self._saw_empty |= bool(empty)
        return empty == set()

    def _empty_tensors(self, sizes: Sizes) -> set[str] | None:
        """None if the request is invalid."""
        inputs = self._request(sizes)
        with contextlib.suppress(RunFailure):
            if not self._watched:
                self._cpu(inputs)
                return set()
            shapes = self._tracer(inputs).shapes
            return {name for name in self._watched if 0 in shapes.get(name, ())}
        return None

    def _sizes_of(self, inputs: Tensors) -> Sizes:
        return {
            entry: size
            for spec, entries in zip(self._specs, self._entries, strict=True)
            for entry, size in zip(entries, inputs[spec.name].shape, strict=False)
            if entry is not None
        }

    def _shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        usual = self._generator.shapes(1, self._generator.size or 1)
        return [
            tuple(
                sizes.get(entry, size)
                for entry, size in zip(entries, shape, strict=True)
            )
            if entries
            else shape
            for entries, shape in zip(self._entries, usual, strict=True)
        ]

    def _request(self, sizes: Sizes) -> Tensors:
        return self._generator.inputs(self._shapes(sizes), Style.POSITIVE)


def may_be_empty(graph: Graph) -> set[str]:
    """The tensors that have a dimension which is neither fixed nor that of an input."""
    of_inputs = {d for name in graph.inputs for d in graph.dimensions.get(name, ())}
    return {
        name
        for name in graph.varying - set(graph.inputs)
        if not all(
            size and (isinstance(size, int) or size in of_inputs)
            for size in graph.dimensions.get(name, ("",))
        )
    }
