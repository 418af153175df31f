"""Generates requests in which each free dimension has a chosen size."""

from ..core.tensors import Signature, Tensors
from .probes import ProbeGenerator, Style

# The sizes of the free dimensions. Those of one name share an entry.
Sizes = dict[object, int]


class FreeDimensions:
    def __init__(self, signature: Signature, generator: ProbeGenerator) -> None:
        self._generator = generator
        # For each input and axis, its entry in `Sizes`, or None if its size is fixed.
        self.entries = {
            spec.name: [
                (spec.dimension_names[axis] or (spec.name, axis)) if size < 0 else None
                for axis, size in enumerate(spec.shape or ())
            ]
            for spec in signature.inputs
        }

    def places(self) -> dict[object, list[tuple[str, int]]]:
        """Returns the input and the axis of each dimension, by its entry in `Sizes`."""
        by_entry: dict[object, list[tuple[str, int]]] = {}
        for name, entries in self.entries.items():
            for axis, entry in enumerate(entries):
                if entry is not None:
                    by_entry.setdefault(entry, []).append((name, axis))
        return by_entry

    def sizes_of(self, inputs: Tensors) -> Sizes:
        return {
            entry: inputs[name].shape[axis]
            for entry, (*_, (name, axis)) in self.places().items()
        }

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        """Returns the inputs' shapes. Sizes that are left out are the first probe's."""
        usual = self._generator.shapes(1, self._generator.size or 1)
        return [
            tuple(
                sizes.get(entry, size)
                for entry, size in zip(entries, shape, strict=True)
            )
            if entries
            else shape
            for entries, shape in zip(self.entries.values(), usual, strict=True)
        ]

    def request(self, sizes: Sizes) -> Tensors:
        return self._generator.inputs(self.shapes(sizes), Style.POSITIVE)
