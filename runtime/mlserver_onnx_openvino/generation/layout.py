"""How an export keeps its KV cache, and what verification found that it allows."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine.plan import ExecutionPlan
from ..native.pages import PAGE_TOKENS

# The names under which the prepared graphs give these results.
LOGITS = "logits"
ENCODED = "encoder_hidden_states"
CROSS_ATTENTION = "cross_attention"
# A graph that cannot mask its own cache is given an input of this name.
DECODER_MASK = "decoder_attention_mask"
# We add these inputs to the graph. The length of the first is the number of last
# positions to give logits for. The others give fused attention each row's last
# position, and the length of the longest row.
LOGITS_TO_KEEP = "wanted_positions"
LAST_POSITIONS = "seqlens_k"
LONGEST = "total_length"
# With our own attention, a run has the tokens of any sequences in one row. These inputs
# are the cache, each sequence's pages in it, each token's sequence and position, and
# the indices of the tokens to give logits for.
PAGES = "kv_pages"
PAGE_TABLE = "page_table"
TOKEN_SEQUENCES = "token_sequences"
TOKEN_POSITIONS = "token_positions"
LOGIT_INDICES = "logit_indices"
# The inputs, other than the cache, that `Decoder` knows how to fill.
KNOWN_INPUTS = frozenset(
    {
        *("input_ids", "decoder_input_ids", "position_ids", "cache_position"),
        *("attention_mask", "encoder_attention_mask", DECODER_MASK, ENCODED),
        "num_logits_to_keep",
    }
)
# A padded cache grows by this many tokens at a time. Each new width costs a copy, and
# OpenVINO takes a sixth longer for a run whose shapes are new.
_WIDTH_STEP = 32
# A cache that is written in place has no padding to read, so it grows in larger steps.
_SLOT_STEP = 128


class Stage(enum.StrEnum):
    """The graphs of an export. Only `STEP` is always there."""

    ENCODER = "encoder"
    # The decoder without a cache, which reads the prompt and makes the cache.
    FIRST = "first"
    # The decoder with a cache.
    STEP = "step"


@dataclass(frozen=True)
class CacheTensor:
    """One input of the step graph. The graphs give its new entries under its name."""

    name: str
    dtype: np.dtype[Any]
    # This is the shape for one token of one sequence.
    shape: tuple[int, ...]
    batch_axis: int
    length_axis: int

    def shape_for(self, rows: int, length: int) -> tuple[int, ...]:
        sizes = {self.batch_axis: rows, self.length_axis: length}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))

    def index(self, rows: slice, start: int, stop: int) -> tuple[slice, ...]:
        parts = [slice(None)] * len(self.shape)
        parts[self.batch_axis] = rows
        parts[self.length_axis] = slice(start, stop)
        return tuple(parts)

    @property
    def bytes_per_token(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class FeatureInput:
    """The input of an encoder that reads features of a fixed size, and no token ids."""

    name: str
    # The shape for one sequence, without the batch's axis.
    shape: tuple[int, ...]
    # The layer and the number of each head whose attention to the features is wanted.
    watched_heads: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class CacheLayout:
    # These grow by one entry for each token of the decoder.
    past: tuple[CacheTensor, ...]
    # These have an entry for each token of the encoder, and never change.
    source: tuple[CacheTensor, ...]
    has_encoder: bool
    # If the encoder reads features, this is their input, and the number of entries of
    # `source` that the encoder makes of them.
    features: FeatureInput | None = None
    encoded_length: int = 0
    # The first graph also gives the attention of the features' `watched_heads`.
    gives_attention: bool = False
    # How many ids the logits have scores for.
    vocabulary: int = 0
    # How many tokens the graph has positions for, if it shows that.
    positions: int | None = None
    # The step graph writes new entries into its cache inputs.
    is_in_place: bool = False
    # The step graph has our attention, which keeps all sequences in one pool of pages.
    is_paged: bool = False
    # A prompt may be read in several runs.
    takes_chunks: bool = False
    # Masked entries before those of a sequence leave its logits alone.
    takes_padding: bool = False
    # Sequences of equal length may share a run. With the second flag, any sequences
    # that can be padded may.
    takes_batches: bool = False
    takes_mixed_batches: bool = False
    # Sharing a run may change a logit by rounding, but by far less than this.
    tie_margin: float = 0.0
    # A token's logits are the same to the last bit, whatever else is in its run.
    is_exact: bool = False

    @property
    def is_fused(self) -> bool:
        """The step graph writes its own cache, and reads no row past its length."""
        return self.is_in_place or self.is_paged

    def width_for(self, length: int) -> int:
        """Returns the capacity of a cache whose longest row has `length` entries."""
        if self.is_paged:
            return (length // PAGE_TOKENS + 1) * PAGE_TOKENS
        if self.is_in_place:
            return (length // _SLOT_STEP + 1) * _SLOT_STEP
        if not self.takes_padding:
            return length
        width = (length // _WIDTH_STEP + 1) * _WIDTH_STEP
        # Some graphs cut their causal mask from a table, which padding uses up too.
        return max(length, min(width, (self.positions or width + 1) - 1))

    def row_bytes(self, length: int, source_length: int) -> int:
        """What one row takes of a cache whose longest rows have these lengths."""
        past, source = self._bytes_per_token
        return self.width_for(length) * past + source_length * source

    @property
    def bytes_per_token(self) -> int:
        return self._bytes_per_token[0]

    @functools.cached_property
    def _bytes_per_token(self) -> list[int]:
        kinds = (self.past, self.source)
        return [sum(tensor.bytes_per_token for tensor in kind) for kind in kinds]


@dataclass
class GenerationPlan:
    """How to drive an export that generates text."""

    layout: CacheLayout
    stages: dict[Stage, ExecutionPlan]
    # This sums up the stages, as if they were one graph.
    whole: ExecutionPlan
    on_openvino: frozenset[Stage]
    # How the provider was chosen, if no setting did that.
    provider_reason: str | None = None
    # Why the decoder is not fused, if that was tried.
    unfused_reason: str | None = None
    # Other work disturbed the timing that chose the provider.
    was_timed_while_busy: bool = False
    # The instruction set of our operators, if the decoder has them. Otherwise a
    # quantised decoder has the reason why not.
    native_operators: str | None = None
    no_native_reason: str | None = None
    # Its encoder of features takes the lower precision that the settings ask for.
    has_rounded_encoder: bool = False
