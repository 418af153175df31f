"""Times a decoder, so that a generator can run on the faster provider."""

import functools
import time
from collections.abc import Sequence

from ....engine.timing import fastest_times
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


def seconds_to_encode(
    encoders: Sequence[StageGraph], trials: CheckPrompts
) -> list[float]:
    features = trials.timed.encoder_inputs
    assert isinstance(features, Features)
    runs = []
    for run, (spec,) in encoders:
        assert isinstance(run, CachedEncoder)
        inputs = {spec.name: features.values[None].astype(spec.dtype)}
        runs.append(functools.partial(run.run, inputs))
    return fastest_times(runs, _ROUNDS)
