"""Token ids and a cache in, the logits of the next token out."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.tensors import Array, Tensors, TensorSpec
from ..engine.sessions import Run
from .cache import Cache
from .layout import DECODER_MASK, ENCODED, LOGITS, CacheLayout, Stage


class StageGraph(NamedTuple):
    run: Run
    inputs: Sequence[TensorSpec]


class Prompt(NamedTuple):
    # What the encoder reads, if there is one, and what the decoder starts from.
    encoder_inputs: Sequence[int]
    tokens: Sequence[int]


class Prefill(NamedTuple):
    """One run on the way through a prompt. The last also has the results."""

    tokens_read: int
    cache: Cache | None = None
    logits: Array | None = None


class Decoder:
    """Fills the inputs of an export's graphs, and runs them. Its methods block."""

    def __init__(
        self, layout: CacheLayout, graphs: Mapping[Stage, StageGraph], chunk_tokens: int
    ) -> None:
        self.layout, self._graphs, self.chunk_tokens = layout, graphs, chunk_tokens

    def prefill(
        self, prompt: Prompt, output_ids: Sequence[int] = (), start: Cache | None = None
    ) -> Iterator[Prefill]:
        """Runs one sequence by itself: its prompt, and any tokens generated since.

        The result depends on nothing else, not even in its rounding. `start` holds
        the entries of the first chunks, if those are known.
        """
        tokens, known = [*prompt.tokens, *output_ids], len(prompt.tokens)
        if Stage.FIRST in self._graphs:
            cache, logits = self._start(prompt)
            read = known + len(prompt.encoder_inputs)
        else:
            cache, logits, read = start or Cache.empty(self.layout), None, 0
        while (done := cache.lengths[0]) < len(tokens):
            if read:
                yield Prefill(read)
            count = (
                self.chunk_tokens if self.layout.takes_chunks else max(known - done, 1)
            )
            chunk = tokens[done : done + count]
            logits, read = self._extend(cache, np.array([chunk])), len(chunk)
        yield Prefill(read, cache, logits)

    def step(self, cache: Cache, tokens: Sequence[int]) -> Array:
        """Append one token to each row. Returns a row of logits for each."""
        if self.layout.takes_padding and not cache.room:
            cache.resize(self.layout.width_for(max(cache.lengths)))
        return self._extend(cache, np.array(tokens)[:, None])

    def regroup(self, rows: Sequence[tuple[Cache, int]]) -> Cache:
        """One cache with these rows, whose `batch_key` is equal. The rest is lost."""
        (cache, _), *_ = rows
        longest = max(other.lengths[row] for other, row in rows)
        cache.regroup(rows, self.layout.width_for(longest))
        return cache

    def batch_key(self, cache: Cache) -> Hashable:
        """Caches with equal keys may be joined."""
        layout = self.layout
        if not layout.takes_batches:
            return cache
        if not layout.takes_mixed_batches:
            return cache.lengths[0], cache.source_lengths[0]
        return None if layout.takes_padding else cache.lengths[0]

    def _start(self, prompt: Prompt) -> tuple[Cache, Array]:
        tokens, source = np.array([prompt.tokens]), np.array([prompt.encoder_inputs])
        tensors: Tensors = {}
        if self.layout.has_encoder:
            values = {"input_ids": source, "attention_mask": np.ones_like(source)}
            tensors[ENCODED] = self._run(Stage.ENCODER, values)[ENCODED]
        values = self._values(tokens, [0], 0, [source.size])
        tensors |= self._run(Stage.FIRST, values | tensors)
        cache = Cache(self.layout, tensors, tokens.size, source.size)
        return cache, _last(tensors[LOGITS])

    def _extend(self, cache: Cache, tokens: Array) -> Array:
        values = self._values(tokens, cache.lengths, cache.width, cache.source_lengths)
        outputs = self._run(Stage.STEP, values | cache.past | cache.source)
        cache.append(outputs, tokens.shape[1])
        return _last(outputs[LOGITS])

    def _values(
        self,
        tokens: Array,
        lengths: Sequence[int],
        width: int,
        source_lengths: Sequence[int],
    ) -> Tensors:
        """A value for each input that a decoder may have, other than its cache."""
        new, known = np.arange(tokens.shape[1]), np.array(lengths)[:, None]
        mask = np.arange(width + len(new)) >= width - known
        source_mask = np.arange(max(source_lengths)) < np.array(source_lengths)[:, None]
        return {
            "input_ids": tokens,
            "decoder_input_ids": tokens,
            "position_ids": known + new,
            "cache_position": width + new,
            "attention_mask": source_mask if self.layout.has_encoder else mask,
            "encoder_attention_mask": source_mask,
            DECODER_MASK: mask,
        }

    def _run(self, stage: Stage, values: Tensors) -> Tensors:
        run, inputs = self._graphs[stage]
        return run({s.name: values[s.name].astype(s.dtype, copy=False) for s in inputs})


def _last(logits: Array) -> Array:
    return logits[:, -1] if logits.ndim == 3 else logits
