"""Generates probes, which are seeded random requests within the graph's limits."""

import contextlib
import enum
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import LoadError
from ..core.tensors import Array, Signature, Tensors, TensorSpec
from ..engine.plan import Sample
from ..engine.sessions import Run, RunFailure
from .guards.hazards import Findings

# Only the style LARGE has floats of this magnitude.
LARGEST_ORDINARY = 256.0
# Sizes to try for free dimensions, in order. Networks that halve an image many times
# accept only the later ones.
_SIZES = (7, 12, 32, 64, 224, 256, 1, 2, 3, 4)
_MAX_ELEMENTS = 1 << 24
# A graph may refuse every probe only at its last node, as BART does without an end
# token. The search for shapes is therefore bounded, in rows and in time.
_MAX_TEXT_ROWS = 12
_MAX_SECONDS_REFUSED = 20
# Up to these sizes, a probe costs too little to leave any out.
_FEW_ELEMENTS = 1 << 12
_FEW_WEIGHT_BYTES = 1 << 24
_WORDS = np.array(["a", "the cat", "Été", "1", "2.5"], object)


class Style(enum.IntEnum):
    """The distribution that a probe's values are drawn from."""

    POSITIVE = 0
    SIGNED = 1
    # Halves and repeats, which show how ties are broken.
    TIED = 2
    # Values like pixels, which some models scale down before anything else.
    WIDE = 3
    ZERO = 4
    # Far enough below zero for an exponential to vanish.
    NEGATIVE = 5
    # Of both signs, up to the size of a timestamp.
    LARGE = 6


_FLOAT_RANGES = {
    Style.POSITIVE: (0.1, 1),
    Style.WIDE: (0, 255),
    Style.NEGATIVE: (-120, -5),
}
_INTEGER_RANGES = {
    Style.POSITIVE: (1, 4),
    Style.SIGNED: (-9, 9),
    Style.TIED: (0, 1),
    Style.WIDE: (1, 255),
    Style.NEGATIVE: (-120, -5),
    Style.LARGE: (-100_000, 100_000),
}


@dataclass
class Probe(Sample):
    style: Style
    # Few real requests are like it, so OpenVINO may refuse it and still be of use.
    is_extreme: bool = False


class ProbeGenerator:
    def __init__(
        self,
        signature: Signature,
        findings: Findings,
        shapes: dict[str, tuple[int, ...]],
        weight_bytes: int,
    ) -> None:
        self._few_elements = _FEW_ELEMENTS if weight_bytes <= _FEW_WEIGHT_BYTES else 0
        self._specs = signature.inputs
        self._findings = findings
        self._shapes = shapes
        self._optional = signature.optional_inputs
        self.styles = [
            style
            for style in Style
            # A large value that becomes a size would take all memory.
            if style != Style.LARGE or not findings.values_set_sizes
        ]
        self._random = np.random.default_rng(0)
        self._tables: dict[str, Array] = {}
        for bound in findings.guards.index_bounds:
            known = self._tables.get(bound.input, np.array(bound.sizes))
            self._tables[bound.input] = np.minimum(known, bound.sizes)
        # The size of free dimensions with which the model first ran.
        self.size: int | None = None
        self._seconds_refused = 0.0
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
        """Returns probes of every style that the model takes, in up to two shapes."""
        probes: list[Probe] = []
        tried = list[list[tuple[int, ...]]]()
        accepted = 0
        max_rows = _MAX_TEXT_ROWS if self._tables else max(_SIZES)
        for size in _SIZES:
            # The second set differs in its rows too, unless the model takes only one.
            for rows in (3, 1) if accepted else (1, min(size, max_rows)):
                shapes = self.shapes(rows, size)
                too_large = sum(map(math.prod, shapes)) > _MAX_ELEMENTS and bool(tried)
                if shapes in tried or too_large:
                    continue
                tried.append(shapes)
                if new_probes := self.in_styles(run, shapes, is_first=not probes):
                    probes += new_probes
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
            probes += self.in_styles(run, shapes, is_first=False)
        return probes

    def in_styles(
        self, run: Run, shapes: list[tuple[int, ...]], is_first: bool
    ) -> list[Probe]:
        # What depends on values shows at the first shapes, so large ones need fewer.
        in_all = is_first or sum(map(math.prod, shapes)) <= self._few_elements
        probes: list[Probe] = []
        for style in self.styles if in_all else (Style.POSITIVE, Style.SIGNED):
            if not probes and self._seconds_refused > _MAX_SECONDS_REFUSED:
                break
            inputs = self.inputs(shapes, style)
            started = time.monotonic()
            try:
                probes.append(Probe(inputs, run(inputs), style, style >= Style.ZERO))
            except RunFailure:
                self._seconds_refused += time.monotonic() - started
        return probes

    def cheapest(self, probes: Sequence[Probe]) -> list[Probe]:
        """Returns the first two probes, and any others that are small."""
        return [
            probe
            for index, probe in enumerate(probes)
            if index < 2
            or sum(a.size for a in probe.inputs.values()) <= self._few_elements
        ]

    def with_optional_inputs(self, run: Run) -> list[Probe]:
        """Returns requests with the optional inputs too, if the model takes them."""
        probes = []
        size = self.size or _SIZES[0]
        for style in (Style.POSITIVE, Style.SIGNED):
            inputs = self.inputs(self.shapes(1, size), style)
            for spec in self._optional:
                shape = self._shape(spec, 1, size, {})
                # Some exports list every weight, and an integer one may be a size.
                if math.prod(shape) <= _FEW_ELEMENTS and spec.dtype.kind not in "iu":
                    inputs[spec.name] = self._tensor(spec, shape, style)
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
            shape.append(fixed if fixed >= 0 else _named_size(name, guess, named))
        return tuple(shape)

    def inputs(self, shapes: list[tuple[int, ...]], style: Style) -> Tensors:
        return {
            spec.name: self._tensor(spec, shape, style)
            for spec, shape in zip(self._specs, shapes, strict=True)
        }

    def _tensor(self, spec: TensorSpec, shape: tuple[int, ...], style: Style) -> Array:
        return np.asarray(self._values(spec, shape, style)).astype(spec.dtype)

    def _values(self, spec: TensorSpec, shape: tuple[int, ...], style: Style) -> Array:
        random = self._random
        kind = spec.dtype.kind
        if kind == "O":
            return _WORDS[random.integers(len(_WORDS), size=shape)]
        if spec.name in self._findings.guards.control_inputs:
            # Small, since they may be sizes. Real requests are compared one by one.
            return np.full(shape, {Style.SIGNED: 2, Style.TIED: 0}.get(style, 1))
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
        if style == Style.ZERO:
            return np.zeros(shape)
        if kind == "f":
            return self._floats(shape, style, float(np.finfo(spec.dtype).max))
        low, high = _INTEGER_RANGES[style]
        bounds = np.iinfo(spec.dtype)
        high = max(min(high, bounds.max), bounds.min)
        values = random.integers(max(low, bounds.min), high + 1, shape)
        # Zero among them would make every division fail.
        return values if style == Style.TIED else np.where(values == 0, 1, values)

    def _floats(self, shape: tuple[int, ...], style: Style, largest: float) -> Array:
        random = self._random
        if style == Style.SIGNED:
            return random.normal(0, 1, shape)
        if style == Style.TIED:
            return random.integers(-6, 7, shape) / 2
        if style == Style.LARGE:
            digits = random.uniform(2, min(9.3, math.log10(largest) - 1), shape)
            return np.asarray(10**digits * random.choice([1, 1, 1, -1], shape))
        return random.uniform(*_FLOAT_RANGES[style], shape)

    def _indices(self, table: Array, shape: tuple[int, ...], signed: bool) -> Array:
        """Returns indices that are distinct if possible, as scattering needs that."""
        count = math.prod(shape) // len(table)
        places = math.prod(table.tolist())
        flat = np.resize(
            self._random.choice(places, min(count, places), replace=False), count
        )
        indices = np.stack(np.unravel_index(flat, table.tolist()), axis=-1)
        return (indices - table if signed else indices).reshape(shape)


def _named_size(name: str, guess: int, named: dict[str, int]) -> int:
    """Exporters name a dimension such as `past_length + length` after its size."""
    if name in named or not name:
        return named.get(name, guess)
    terms = [term.strip() for term in name.split("+")]
    return sum(int(t) if t.isdecimal() else named.setdefault(t, guess) for t in terms)
