"""Times a decoder, so that a generator can run on the faster provider."""

import time

from ...decoder import Decoder, Features, StageGraph
from .trials import CheckPrompts
from .variants import CachedEncoder

# We estimate the time of a typical request from one prefill and a few steps.
_ANSWER_TOKENS = 32
_ROUNDS = 2
_STEPS = 4


def seconds_per_request(decoder: Decoder, trials: CheckPrompts) -> float:
    """Uses the fastest of several tries, since other work on the machine only adds
    time.
    """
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


def seconds_to_encode(encoder: StageGraph, trials: CheckPrompts) -> float:
    features = trials.timed.encoder_inputs
    assert isinstance(encoder.run, CachedEncoder) and isinstance(features, Features)
    (spec,) = encoder.inputs
    inputs = {spec.name: features.values[None].astype(spec.dtype)}
    started = time.perf_counter()
    encoder.run.run(inputs)
    return time.perf_counter() - started
