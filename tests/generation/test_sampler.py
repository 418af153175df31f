from collections import Counter

import numpy as np
import pytest

from mlserver_onnx_openvino.core.errors import RequestError
from mlserver_onnx_openvino.generation.sampler import Sampler
from mlserver_onnx_openvino.generation.sampling_params import SamplingParams
from tests.support.graphs import floats

LOGITS = np.log(floats(0.1, 0.4, 0.3, 0.2))


def run(count, logits=LOGITS, prompt=(), **options):
    sampler, made = Sampler(SamplingParams(count, **options), prompt), []
    for _ in range(count):
        made.append(sampler.choose(logits))
        sampler.append(made[-1])
    return made


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 9, 4]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 3, 2]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 3, 0]),
        # Of the best three, the first two have more than three quarters.
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 3, 0]),
        ({"temperature": 1, "banned": ((1,),)}, [1, 0, 3, 2]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, weights):
    counts = Counter(run(3000, seed=0, **options))
    assert set(counts) == set(np.flatnonzero(weights))
    shares = [counts[token] / 3000 for token in range(4)]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


def test_only_a_seed_repeats_a_draw():
    draws = [run(60, temperature=1, seed=seed) for seed in (1, 1, 2, None, None)]
    assert draws[0] == draws[1] and len(set(map(tuple, draws))) == 4


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [1, 1, 1, 1]),
        ({"repetition_penalty": 1.5, "prompt": [1]}, [2, 1, 1, 1]),
        ({"repetition_penalty": 3, "logits": floats(1, 4, 3, 2)}, [1, 2, 3, 1]),
        ({"no_repeat_ngram_size": 1}, [1, 2, 3, 0]),
        ({"no_repeat_ngram_size": 2, "prompt": [1, 1]}, [2, 1, 3, 1]),
        ({"banned": ((1, 1), (2, 1, 2))}, [1, 2, 1, 3]),
        ({"banned_first": (1, 2)}, [3, 1, 1, 1]),
        ({"min_tokens": 2, "end_tokens": (1,)}, [2, 2, 1, 1]),
        ({"forced_first": 0, "forced_last": 3}, [0, 1, 1, 3]),
    ],
)
def test_greedy_decoding_follows_the_rules(options, tokens):
    assert run(4, **options) == tokens


def test_a_near_tie_is_left_open():
    sampler = Sampler(SamplingParams(9), [])
    choices = [sampler.choose(floats(1, 1.001, 0), margin) for margin in (0.01, 1e-4)]
    assert choices == [None, 1]


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf] * 2])
@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_comes_of_broken_logits(logits, temperature):
    with pytest.raises(RequestError, match="NaN or infinity"):
        run(1, floats(*logits), temperature=temperature)


def test_min_p_keeps_the_tokens_that_are_nearly_as_likely_as_the_best():
    sampler = Sampler(SamplingParams(999, temperature=1, min_p=0.4, seed=0), [0])
    logits = np.log([0.1, 0.5, 0.15, 0.25])
    assert {sampler.choose(logits) for _ in range(200)} == {1, 3}
