"""Probes: seeded random requests within the limits that the graph shows."""

import contextlib
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.errors import LoadError
from ..core.tensors import Array, Signature, Tensors, TensorSpec
from ..engine.plan import Sample
from ..engine.sessions import RunFailure
from .hazards import Findings

Run = Callable[[Tensors], Tensors]

# Sizes to try for free dimensions, in order. Networks that halve an image many times
# accept only the later ones.
_SIZES = (7, 12, 32, 64, 224, 256, 1, 2, 3, 4)
_MOST_ELEMENTS = 1 << 24
_WORDS = np.array(["a", "the cat", "Été", "1", "2.5"], object)


class Style(enum.IntEnum):
    """The distribution that a probe's values are drawn from."""

    POSITIVE = 0
    SIGNED = 1
    # Halves and repeats, which show how ties are broken.
    TIED = 2
    # Values like pixels, which some models scale down before anything else.
    WIDE = 3


@dataclass
class Probe(Sample):
    style: Style


class ProbeGenerator:
    def __init__(
        self,
        signature: Signature,
        findings: Findings,
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        self._specs, self._findings, self._shapes = signature.inputs, findings, shapes
        self._random = np.random.default_rng(0)
        self._tables: dict[str, Array] = {}
        for bound in findings.guards.index_bounds:
            known = self._tables.get(bound.input, np.array(bound.sizes))
            self._tables[bound.input] = np.minimum(known, bound.sizes)
        # The size of free dimensions with which the model first ran.
        self.size: int | None = None
        self._check_shapes(signature)

    def _check_shapes(self, signature: Signature) -> None:
        specs = {spec.name: spec for spec in signature.inputs}
        for name, shape in self._shapes.items():
            if name not in specs:
                raise LoadError(
                    f"--shape: expected an input among {list(specs)}, got {name!r}"
                )
            if mismatch := specs[name].mismatch(
                np.broadcast_to(np.zeros((), specs[name].dtype), shape)
            ):
                raise LoadError(f"--shape of {name!r}: {mismatch}")

    def accepted_by(self, run: Run) -> list[Probe]:
        """Requests of every style that the model takes, in up to two sets of shapes."""
        probes: list[Probe] = []
        tried, accepted = list[list[tuple[int, ...]]](), 0
        for size in _SIZES:
            # The second set differs in its rows too, unless the model takes only one.
            for rows in (3, 1) if accepted else (1, size):
                shapes = self.shapes(rows, size)
                too_large = sum(map(math.prod, shapes)) > _MOST_ELEMENTS and bool(tried)
                if shapes in tried or too_large:
                    continue
                tried.append(shapes)
                if found := self._in_all_styles(run, shapes):
                    probes += found
                    accepted += 1
                    self.size = self.size or size
                    break
            if accepted == 2:
                break
        if (
            accepted == 1
            and self.size
            and (shapes := self.shapes(3, self.size)) not in tried
        ):
            probes += self._in_all_styles(run, shapes)
        return probes

    def _in_all_styles(self, run: Run, shapes: list[tuple[int, ...]]) -> list[Probe]:
        probes = []
        for style in Style:
            inputs = self.inputs(shapes, style)
            with contextlib.suppress(RunFailure):
                probes.append(Probe(inputs, run(inputs), style))
        return probes

    def shapes(self, rows: int, size: int) -> list[tuple[int, ...]]:
        named: dict[str, int] = {}
        for spec in self._specs:
            named |= zip(
                spec.dimension_names, self._shapes.get(spec.name, ()), strict=False
            )
        return [self._shape(spec, rows, size, named) for spec in self._specs]

    def _shape(
        self, spec: TensorSpec, rows: int, size: int, named: dict[str, int]
    ) -> tuple[int, ...]:
        if spec.name in self._shapes:
            return self._shapes[spec.name]
        declared = (-1, -1) if spec.shape is None else spec.shape
        shape = []
        for axis, fixed in enumerate(declared):
            name = spec.dimension_names[axis] if spec.dimension_names else ""
            is_colour = (
                len(declared) == 4 and axis == 1 and tuple(declared[1:]) == (-1,) * 3
            )
            guess = rows if axis == 0 else 3 if is_colour else size
            shape.append(
                fixed
                if fixed >= 0
                else named.setdefault(name, guess)
                if name
                else guess
            )
        return tuple(shape)

    def inputs(self, shapes: list[tuple[int, ...]], style: Style) -> Tensors:
        return {
            spec.name: np.asarray(self._values(spec, shape, style)).astype(spec.dtype)
            for spec, shape in zip(self._specs, shapes, strict=True)
        }

    def _values(self, spec: TensorSpec, shape: tuple[int, ...], style: Style) -> Array:
        random, kind = self._random, spec.dtype.kind
        if kind == "O":
            return _WORDS[random.integers(len(_WORDS), size=shape)]
        if spec.name in self._findings.guards.control_inputs:
            # Small, since they may be sizes. Real requests are compared one by one.
            return np.full(shape, (1, 2, 0, 1)[style])
        if (table := self._tables.get(spec.name)) is not None:
            return self._indices(
                table, shape, signed=style == Style.SIGNED and kind == "i"
            )
        if (
            kind == "b"
            or "mask" in spec.name.lower()
            or spec.name in self._findings.flag_inputs
        ):
            flags = np.array(random.random(shape) < 0.8)
            if len(shape) > 1:
                flags[..., :1] = True  # Attention over nothing at all is undefined.
            return flags
        if kind == "f":
            return (
                random.uniform(0.1, 1, shape),
                random.normal(0, 1, shape),
                random.integers(-6, 7, shape) / 2,
                random.uniform(0, 255, shape),
            )[style]
        bounds = np.iinfo(spec.dtype)
        low, high = ((1, 4), (-9, 9), (0, 1), (1, 255))[style]
        values = random.integers(max(low, bounds.min), min(high, bounds.max) + 1, shape)
        # Zero among them would make every division fail.
        return np.where(values == 0, 1, values) if style == Style.SIGNED else values

    def _indices(self, table: Array, shape: tuple[int, ...], signed: bool) -> Array:
        """Distinct as far as possible: scattering to one place twice is undefined."""
        count = math.prod(shape) // len(table)
        places = math.prod(table.tolist())
        flat = np.resize(
            self._random.choice(places, min(count, places), replace=False), count
        )
        indices = np.stack(np.unravel_index(flat, table.tolist()), axis=-1)
        return (indices - table if signed else indices).reshape(shape)
