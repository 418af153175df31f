"""The kinds of rotary embedding, and their tables of cosines and sines.

The formulas are those of the kinds' papers, with transformers' defaults. Angles are
computed in FP32, as they were in training: a more exact one differs at late positions.
"""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from ...core.tensors import Array


class Rotary(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    # These two are the model's lengths, from the top level of its config.
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt

    @property
    def positions(self) -> int:
        return self.max_position_embeddings

    def width(self, head_size: int) -> int:
        """Returns how many of a head's values are rotated."""
        return int(head_size * self.partial_rotary_factor)

    def tables(self, head_size: int) -> tuple[Array, Array]:
        """Returns the cosines and the sines, with a row for each position."""
        width = self.width(head_size)
        exponents = np.arange(0, width, 2, dtype=np.float32) / width
        periods = (self.rope_theta ** exponents.astype(float)).astype(np.float32)
        frequencies = self._frequencies(periods).astype(np.float32)
        angles = np.outer(np.arange(self.positions, dtype=np.float32), frequencies)
        return np.cos(angles) * self._gain(), np.sin(angles) * self._gain()

    def _frequencies(self, periods: Array) -> Array:
        """`periods` has the number of positions in which each pair turns a radian."""
        return 1 / periods

    def _gain(self) -> float:
        return 1.0


class _Default(Rotary):
    rope_type: Literal["default"]


class _Linear(Rotary):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def _frequencies(self, periods: Array) -> Array:
        return 1 / periods / self.factor


class _Dynamic(Rotary):
    """This kind changes its frequencies only beyond the positions that we serve."""

    rope_type: Literal["dynamic"]
    factor: PositiveFloat


class _Llama3(Rotary):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def _frequencies(self, periods: Array) -> Array:
        turns = self.original_max_position_embeddings / (2 * math.pi * periods)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return _blend(periods, self.factor, kept)


class _Yarn(Rotary):
    rope_type: Literal["yarn"]
    factor: Annotated[float, Field(ge=1)]
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: Literal[True] = True

    def _frequencies(self, periods: Array) -> Array:
        pairs = len(periods)

        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / (2 * math.pi * times)
            return pairs * math.log(period, self.rope_theta)

        first = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        last = min(math.ceil(pair_that_turns(self.beta_slow)), 2 * pairs - 1)
        ramp = (np.arange(pairs) - first) / (last - first or 0.001)
        return _blend(periods, self.factor, 1 - ramp.clip(0, 1))

    def _gain(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(self.factor)


class _LongRope(Rotary):
    """Beyond its original length, this kind changes to `long_factor` for all tokens.

    That would make the cache wrong, so the tables end there.
    """

    rope_type: Literal["longrope", "su"]
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    attention_factor: PositiveFloat | None = None

    @property
    def positions(self) -> int:
        return self.original_max_position_embeddings

    def _frequencies(self, periods: Array) -> Array:
        return 1 / (np.array(self.short_factor, np.float32) * periods)

    def _gain(self) -> float:
        stretch = max(self.max_position_embeddings / self.positions, 1)
        return self.attention_factor or math.sqrt(1 + math.log(stretch, self.positions))


AnyRotary = Annotated[
    _Default | _Linear | _Dynamic | _Llama3 | _Yarn | _LongRope,
    Field(discriminator="rope_type"),
]


def _blend(periods: Array, factor: float, kept: Array) -> Array:
    """Slows each frequency down by the factor, except for its share that is `kept`."""
    frequencies = 1 / periods
    blended: Array = frequencies * kept + frequencies / factor * (1 - kept)
    return blended
