import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.hub.generation_config import (
    GenerationConfig,
    read_generation_config,
)
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.generation.sampler import Sampler
from mlserver_onnx_openvino.generation.text.parameters import GenerationParameters
from mlserver_onnx_openvino.generation.text.rules import SamplingRules
from tests.support import hub
from tests.support.strategies import json_values

SAMPLES = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


def sampling(request, defaults=None, prompt_length=10):
    config = GenerationConfig.model_validate(defaults or {})
    return SamplingRules(GenerationParameters.parse(request), config, 100).sampling(
        prompt_length, 500, 256
    )


@pytest.mark.parametrize(
    ("request_", "defaults", "wanted"),
    [
        ({}, {}, {"temperature": 0, "max_tokens": 256, "seed": None}),
        ({}, {"temperature": 0.6}, {"temperature": 0}),
        ({}, SAMPLES, {"temperature": 0.6, "top_p": 0.9, "top_k": 50}),
        ({"temperature": 0}, SAMPLES, {"temperature": 0}),
        ({"do_sample": False}, SAMPLES, {"temperature": 0}),
        ({"top_k": -1}, SAMPLES, {"top_k": 0}),
        ({"temperature": 0.7}, {}, {"temperature": 0.7, "top_k": 0}),
        ({"temperature": "0.7"}, {}, {"temperature": 0.7}),
        ({"temperature": 0.7, "top_k": 1}, {}, {"temperature": 0}),
        ({"top_p": 0.5, "random_seed": 0}, {}, {"temperature": 1, "seed": 0}),
        ({"top_p": 1, "seed": -1}, {}, {"temperature": 0, "seed": 2**64 - 1}),
        ({}, {"max_length": 30, "min_length": 14}, {"max_tokens": 20, "min_tokens": 4}),
        ({}, {"max_length": 30, "max_new_tokens": 7}, {"max_tokens": 7}),
        ({"max_new_tokens": 900}, {"max_new_tokens": 7}, {"max_tokens": 500}),
        ({"end_id": 2}, {"eos_token_id": [1, 3]}, {"end_tokens": (1, 3, 2)}),
        ({"eos_token_id": [4, 5]}, {"eos_token_id": 1}, {"end_tokens": (4, 5)}),
        ({"min_p": 0.1}, {}, {"temperature": 1, "min_p": 0.1}),
        ({}, {"repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        (
            {},
            {"eos_token_id": 1, "bad_words_ids": [[1], [2, 3]], "suppress_tokens": [4]},
            {"banned": ((2, 3), (4,))},
        ),
    ],
)
def test_a_request_is_laid_over_the_model_s_defaults(request_, defaults, wanted):
    found = vars(sampling(request_, defaults))
    assert {key: found[key] for key in wanted} == wanted


def test_a_first_token_is_forced_only_behind_the_start_token():
    forced = [sampling({}, {"forced_bos_token_id": 0}, n).forced_first for n in (1, 2)]
    assert forced == [0, None]
    assert sampling({"forced_bos_token_id": 7}, {}, 1).forced_first == 7
    with pytest.raises(InvalidRequest, match="forced_bos_token_id"):
        sampling({"forced_bos_token_id": 7}, {}, 2)


@pytest.mark.parametrize(
    "request_",
    [
        *({"num_beams": 17}, {"best_of": 2}, {"n": 0}, {"bad_words": [1]}),
        *({"logprobs": 0}, {"frequency_penalty": 2.5}, {"logit_bias": {"a": 1}}),
        {"n": 3, "num_beams": 2},
        *({"max_tokens": -1}, {"temperature": -1}, {"top_p": 1.5}, {"top_k": 1.5}),
        *({"seed": "1"}, {"stop": [1]}, {"end_id": 100}, {"repetition_penalty": 0}),
        {"max_tokens": 3, "max_new_tokens": 4},
    ],
)
def test_what_we_lack_or_cannot_read_is_refused_by_name(request_):
    with pytest.raises(InvalidRequest, match=f"'{next(iter(request_))}"):
        sampling(request_)


def test_sampling_replaces_the_model_s_beams_but_not_the_request_s():
    own = {"num_beams": 4, "length_penalty": 2.0}
    assert (sampling({}, own).beams, sampling({}, own).length_penalty) == (4, 2)
    assert sampling({"temperature": 0.5}, own).beams == 1
    with pytest.raises(InvalidRequest, match="cannot sample too"):
        sampling({"temperature": 0.5, "num_beams": 2})
    with pytest.raises(InvalidRequest, match="num_beam_groups"):
        sampling({}, own | {"num_beam_groups": 2})


def test_an_option_that_is_switched_off_is_no_reason_to_refuse():
    off = {"num_beams": 1, "bad_words": "", "logprobs": False, "frequency_penalty": 0.0}
    assert sampling(off | {"logit_bias": {}, "n": None}) == sampling({})


@pytest.mark.parametrize(
    ("defaults", "request_", "is_refused"),
    [
        ({"num_beams": 4, "not_one_of_transformers": 3}, {}, False),
        ({"typical_p": 0.5}, {}, False),
        ({"typical_p": 0.5}, {"temperature": 1}, True),
        ({"typical_p": 0.5}, {"temperature": 1, "typical_p": 1}, False),
        ({"sequence_bias": [[[1], 2.0]]}, {}, True),
    ],
)
def test_a_default_that_we_lack_is_refused_where_it_matters(
    defaults, request_, is_refused
):
    refusal = pytest.raises(InvalidRequest, match=f"{next(iter(defaults))}.* remove it")
    with refusal if is_refused else contextlib.nullcontext():
        assert sampling(request_, defaults).max_tokens == 256


def test_config_json_has_the_tokens_that_the_generation_config_leaves_out(tmp_path):
    hub.write(tmp_path, config={"text_config": {"eos_token_id": 2}, "top_k": 7})
    assert read_generation_config([tmp_path]).top_k == 7
    hub.write(tmp_path, generation_config={"do_sample": True})
    config = read_generation_config([tmp_path])
    assert (config.eos_token_id, config.top_k) == ((2,), None)


KEYS = [*GenerationConfig.model_fields, "max_tokens", "seed", "stop", "end_id", "n"]
options = st.dictionaries(st.sampled_from(KEYS), json_values, max_size=3)


@given(options, options)
def test_any_options_give_a_token_or_a_clear_error(tmp_path, request_, defaults):
    with contextlib.suppress(InvalidRequest, LoadError):
        hub.write(tmp_path, generation_config=defaults)
        config = read_generation_config([tmp_path]).within(100)
        found = SamplingRules(
            GenerationParameters.parse(request_), config, 100
        ).sampling(1, 500, 256)
        assert 0 <= Sampler(found, [7]).choose(np.arange(100.0)) < 100
