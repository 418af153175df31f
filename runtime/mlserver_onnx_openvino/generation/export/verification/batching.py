"""Finds which ways of saving time leave a decoder's logits as they are."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....core.tensors import Array
from ....engine.sessions import RunFailure
from ...decoder import Decoder
from ...layout import CacheLayout, Stage
from .trials import CHUNK_TOKENS, CheckPrompts, quantisation_error, rounding_error
from .variants import Graphs

# The trials show only a sample of the rounding errors, and long texts have larger ones.
_MARGIN_FACTOR = 16
_MIN_MARGIN = 1e-5


def with_batching(
    layout: CacheLayout,
    graphs: Graphs,
    trials: CheckPrompts,
    unequal: Array,
    rounds_rows: bool,
) -> CacheLayout:
    """Returns the layout with each kind of batching that leaves the logits the same.

    `unequal` has the logits of the trials of unequal lengths, each run by itself.
    `rounds_rows` says that the graph quantises each token's activations by themselves.
    A last bit that differs can then grow to the size of the quantisation's own error.
    """
    plain = Decoder(layout, graphs, CHUNK_TOKENS)
    errors = [0.0]
    measure = quantisation_error if rounds_rows else rounding_error

    def allow(expected: Array, run: Callable[[Decoder], Array], **changes: Any) -> None:
        nonlocal layout
        changed = replace(layout, **changes)
        try:
            error = measure(expected, run(Decoder(changed, graphs, CHUNK_TOKENS)))
        except (RunFailure, ValueError, IndexError):
            # After a failure, OpenVINO fails valid runs too until it has had others.
            with contextlib.suppress(RunFailure):
                trials.alone(plain, trials.equal)
            return
        if error is not None:
            layout = changed
            errors.append(error)

    def alone(decoder: Decoder) -> Array:
        return trials.alone(decoder, trials.unequal)

    def mixed(decoder: Decoder) -> Array:
        return trials.together(decoder, trials.unequal, decoder.layout.takes_padding)

    if Stage.FIRST not in graphs:
        allow(unequal, alone, takes_chunks=True)
    if layout.is_fused:
        layout = replace(layout, takes_padding=True)
    else:
        allow(unequal, alone, takes_padding=True)
    if layout.takes_padding or layout.has_encoder:
        allow(unequal, mixed, takes_batches=True, takes_mixed_batches=True)
    if not layout.takes_batches:
        together = functools.partial(trials.together, prompts=trials.equal)
        allow(trials.alone(plain, trials.equal), together, takes_batches=True)
    if layout.is_paged and layout.takes_chunks and layout.takes_mixed_batches:
        # Any product that we have left to ONNX Runtime may have spoilt this.
        return replace(layout, is_exact=max(errors) == 0)
    if rounds_rows or not (layout.takes_batches or layout.takes_chunks):
        return layout
    return replace(layout, tie_margin=max(max(errors) * _MARGIN_FACTOR, _MIN_MARGIN))
