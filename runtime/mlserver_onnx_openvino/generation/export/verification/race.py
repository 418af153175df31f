"""Times a decoder, so that a generator can run on the faster provider."""

import time

from ...decoder import Decoder, Features, StageGraph
from .forms import CachedEncoder
from .trials import TrialPrompts

# A usual request, whose time is worked out from a prefill and a few steps.
_ANSWER_TOKENS = 32
_ROUNDS = 2
_STEPS = 4


def seconds_a_request(decoder: Decoder, trials: TrialPrompts) -> float:
    """The quickest of several tries counts, since other work only ever adds time."""
    prefills = []
    steps = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        cache, _ = decoder.prefill(trials.timed)
        prefills.append(time.perf_counter() - started)
        for _ in range(_STEPS):
            started = time.perf_counter()
            decoder.step(cache, [0])
            steps.append(time.perf_counter() - started)
    return min(prefills) + _ANSWER_TOKENS * min(steps)


def seconds_to_encode(encoder: StageGraph, trials: TrialPrompts) -> float:
    features = trials.timed.encoder_inputs
    assert isinstance(encoder.run, CachedEncoder) and isinstance(features, Features)
    (spec,) = encoder.inputs
    inputs = {spec.name: features.values[None].astype(spec.dtype)}
    started = time.perf_counter()
    encoder.run.run(inputs)
    return time.perf_counter() - started
