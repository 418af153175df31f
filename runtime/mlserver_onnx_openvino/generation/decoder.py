"""Runs the graphs of a generator: token ids and a cache go in, and logits come out."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.tensors import Array, Tensors, TensorSpec
from ..engine.sessions import Run
from .cache import Cache, Chunk, DenseCache
from .layout import (
    CROSS_ATTENTION,
    DECODER_MASK,
    ENCODED,
    LAST_POSITIONS,
    LOGITS,
    LOGITS_TO_KEEP,
    LONGEST,
    CacheLayout,
    Stage,
)
from .padded_cache import PaddedCache
from .paged_cache import PagedCache, PagePool, paged_inputs
from .slot_cache import SlotCache


class StageGraph(NamedTuple):
    run: Run
    inputs: Sequence[TensorSpec]


@dataclass(frozen=True, eq=False)
class Features:
    """What an encoder reads in place of tokens. It counts as `length` tokens."""

    values: Array
    length: int

    def __len__(self) -> int:
        return self.length


class Prompt(NamedTuple):
    # `encoder_inputs` is empty without an encoder. The decoder starts from `tokens`.
    encoder_inputs: Sequence[int] | Features
    tokens: Sequence[int]
    # If the layout `gives_attention`, the engine's thread calls this with it. Its axes
    # are the heads, the tokens and the encoder's positions.
    on_attention: Callable[[Array], None] | None = None


class Decoder:
    """Fills the inputs of an export's graphs, and runs them. Its methods block."""

    def __init__(
        self, layout: CacheLayout, graphs: Mapping[Stage, StageGraph], chunk_tokens: int
    ) -> None:
        self.layout = layout
        self._graphs = graphs
        self.chunk_tokens = chunk_tokens
        # Such a graph reads the prompt, and makes the cache.
        self.has_first_graph = Stage.FIRST in graphs
        self._pool = PagePool(layout) if layout.is_paged else None
        # A window of audio may be decoded several times, and is encoded only once.
        self._encoded = weakref.WeakKeyDictionary[Features, Array]()

    def new_cache(self, tokens: int) -> Cache:
        """Returns an empty cache for a sequence of about that many tokens."""
        if self._pool:
            return PagedCache(self._pool)
        if not self.layout.is_in_place:
            return PaddedCache.empty(self.layout)
        return SlotCache(self.layout, tokens)

    def prefill(
        self, prompt: Prompt, gives_all_logits: bool = False
    ) -> tuple[Cache, Array]:
        """Reads a whole prompt. Returns the logits of its last position, or of all."""
        cache = None
        logits = []
        done = 0
        while cache is None or done < len(prompt.tokens):
            count = self.prefill_size(
                prompt, done, len(prompt.tokens), gives_all_logits
            )
            logits_to_keep = count if gives_all_logits else 1
            tokens = prompt.tokens[done : done + count]
            if cache is None and self.has_first_graph:
                start = prompt._replace(tokens=tokens)
                cache, chunk_logits = self.start(start, logits_to_keep)
            else:
                cache = cache or self.new_cache(len(prompt.tokens))
                (chunk_logits,) = self.extend(cache, np.array([tokens]), logits_to_keep)
            logits.append(chunk_logits)
            done += count
        return cache, np.concatenate(logits) if gives_all_logits else logits[-1]

    def prefill_size(
        self, prompt: Prompt, done: int, total: int, gives_all_logits: bool
    ) -> int:
        """How many tokens the next run of a prefill reads, after `done` of `total`.

        `total` also counts any tokens that were generated before a preemption.
        """
        is_first_graph = done == 0 and self.has_first_graph
        if self.layout.takes_chunks and not is_first_graph:
            return min(self.chunk_tokens, total - done)
        in_one_run = len(prompt.tokens)
        if gives_all_logits:
            # No run may give the logits of more than a chunk.
            in_one_run = min(in_one_run, self.chunk_tokens)
        return max(in_one_run - done, 1)

    def step(self, cache: Cache, tokens: Sequence[int]) -> Array:
        """Append one token to each row. Returns a row of logits for each."""
        return self.extend(cache, np.array(tokens)[:, None])[:, -1]

    def extend(self, cache: Cache, tokens: Array, logits_to_keep: int = 1) -> Array:
        """Append tokens to each row.

        Returns the logits of the last `logits_to_keep`.
        """
        if self._pool:
            rows = enumerate(tokens.tolist())
            chunks = [Chunk(cache, row, ids, logits_to_keep) for row, ids in rows]
            return np.stack(self.extend_rows(chunks))
        assert isinstance(cache, DenseCache)
        cache.reserve(count := tokens.shape[1])
        values = self._values(tokens, cache.lengths, cache.width, cache.source_lengths)
        values |= _logits_inputs(logits_to_keep)
        outputs = self._run(Stage.STEP, values | cache.past | cache.source)
        cache.append(outputs, count)
        return _by_position(outputs[LOGITS])[:, -logits_to_keep:]

    def extend_rows(self, chunks: Sequence[Chunk]) -> list[Array]:
        """Reads the chunks in one run, and returns the logits of each.

        Unless the cache is paged, they must be all rows of one cache, and equally long.
        """
        if not self._pool:
            tokens = [chunk.tokens for chunk in sorted(chunks, key=lambda c: c.row)]
            first = chunks[0]
            logits = self.extend(first.cache, np.array(tokens), first.logits_to_keep)
            return [logits[chunk.row] for chunk in chunks]
        (logits,) = self._run(Stage.STEP, paged_inputs(self._pool, chunks))[LOGITS]
        results = []
        for chunk in chunks:
            chunk.cache.lengths[chunk.row] += len(chunk.tokens)
            results.append(logits[: chunk.logits_to_keep])
            logits = logits[chunk.logits_to_keep :]
        return results

    def regroup(self, rows: Sequence[tuple[Cache, int]]) -> tuple[Cache, list[int]]:
        """Joins rows whose caches have an equal `batch_key`, and returns each new
        index.
        """
        cache = max((cache for cache, _ in rows), key=lambda each: sum(each.lengths))
        return cache, cache.regroup(rows)

    def batch_key(self, cache: Cache) -> Hashable:
        """Caches with equal keys may be joined."""
        layout = self.layout
        if not layout.takes_batches:
            return cache
        if not layout.takes_mixed_batches:
            return cache.lengths[0], cache.source_lengths[0]
        return None if layout.takes_padding else cache.lengths[0]

    def _encode(self, inputs: Sequence[int] | Features) -> Array:
        if not isinstance(inputs, Features):
            ids = np.array([inputs])
            values = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            return self._run(Stage.ENCODER, values)[ENCODED]
        if inputs not in self._encoded:
            assert self.layout.features
            values = {self.layout.features.name: inputs.values[None]}
            self._encoded[inputs] = self._run(Stage.ENCODER, values)[ENCODED]
        return self._encoded[inputs]

    def start(self, prompt: Prompt, logits_to_keep: int) -> tuple[Cache, Array]:
        """Runs any encoder and the first graph, which makes the cache."""
        tokens = np.array([prompt.tokens])
        tensors = dict[str, Array]()
        length = 0
        if self.layout.has_encoder:
            tensors[ENCODED] = self._encode(prompt.encoder_inputs)
            length = tensors[ENCODED].shape[1]
        values = self._values(tokens, [0], 0, [length]) | _logits_inputs(logits_to_keep)
        tensors |= self._run(Stage.FIRST, values | tensors)
        if prompt.on_attention:
            prompt.on_attention(
                tensors[CROSS_ATTENTION].reshape(-1, tokens.size, length)
            )
        cache = PaddedCache(self.layout, tensors, tokens.size, length)
        return cache, _by_position(tensors[LOGITS])[0, -logits_to_keep:]

    def _values(
        self,
        tokens: Array,
        lengths: Sequence[int],
        width: int,
        source_lengths: Sequence[int],
    ) -> Tensors:
        if self.layout.is_in_place:
            return _in_place_values(tokens, lengths)
        values = graph_values(tokens, lengths, width)
        if self.layout.has_encoder:
            mask = np.arange(max(source_lengths)) < np.array(source_lengths)[:, None]
            values["attention_mask"] = values["encoder_attention_mask"] = mask
        return values

    def _run(self, stage: Stage, values: Tensors) -> Tensors:
        run, inputs = self._graphs[stage]
        return run({s.name: values[s.name].astype(s.dtype, copy=False) for s in inputs})


def graph_values(tokens: Array, lengths: Sequence[int], width: int) -> Tensors:
    """Returns a value for each input that a decoder may have, given a cache of that
    width.
    """
    new = np.arange(tokens.shape[1])
    known = np.array(lengths)[:, None]
    mask = np.arange(width + len(new)) >= width - known
    return {
        "input_ids": tokens,
        "decoder_input_ids": tokens,
        "position_ids": known + new,
        "cache_position": width + new,
        "attention_mask": mask,
        DECODER_MASK: mask,
        "num_logits_to_keep": np.array(1),
    }


def _in_place_values(tokens: Array, lengths: Sequence[int]) -> Tensors:
    positions = np.array(lengths)[:, None] + np.arange(tokens.shape[1])
    longest = max(lengths) + tokens.shape[1]
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "cache_position": positions[0],
        "attention_mask": np.arange(longest) <= positions[:, -1:],
        LAST_POSITIONS: positions[:, -1],
        LONGEST: np.array(longest),
    }


def _logits_inputs(count: int) -> Tensors:
    return {
        LOGITS_TO_KEEP: np.zeros(count, np.float32),
        "num_logits_to_keep": np.array(count),
    }


def _by_position(logits: Array) -> Array:
    return logits if logits.ndim == 3 else logits[:, None]
