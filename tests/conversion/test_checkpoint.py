"""Decoders that are built straight from safetensors."""

import json
import os

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.conversion.checkpoint.converter import CheckpointConverter
from mlserver_onnx_openvino.conversion.checkpoint.errors import Unsupported
from mlserver_onnx_openvino.conversion.checkpoint.families import parse_config
from mlserver_onnx_openvino.conversion.weights import quantise_file
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import CPU
from mlserver_onnx_openvino.generation.decoder import Prompt
from tests.support import checkpoints
from tests.support.checkpoints import FAMILIES, HEAD, KV_HEADS, LLAMA

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()


def convert(folder, bits=None):
    CheckpointConverter(folder).convert(bits, folder)
    return folder


def plain_logits(path):
    """Runs the file on ONNX Runtime alone, as it would run any export."""
    session = onnxruntime.InferenceSession(path, providers=[CPU])
    empty = np.zeros((1, KV_HEADS, 0, HEAD), np.float32)
    feed = dict.fromkeys((value.name for value in session.get_inputs()), empty)
    feed["input_ids"] = np.array([TOKENS])
    feed["attention_mask"] = np.ones((1, len(TOKENS)), np.int64)
    return session.run(["logits"], feed)[0][0]


@pytest.mark.parametrize("name", FAMILIES)
async def test_each_family_is_served_with_the_logits_of_its_definition(
    load_here, tmp_path, name
):
    folder = convert(checkpoints.save(tmp_path / "m", FAMILIES[name]))
    decoder = (await load_here(None, folder)).backend._runner.decoder  # noqa: SLF001
    assert decoder.layout.is_in_place and decoder.layout.takes_mixed_batches
    cache, logits = decoder.prefill(Prompt([], TOKENS[:-3]), gives_all_logits=True)
    steps = [decoder.step(cache, [token]) for token in TOKENS[-3:]]
    expected = checkpoints.logits(FAMILIES[name], TOKENS)
    np.testing.assert_allclose(np.concatenate([logits, *steps]), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("dtype", "shards"), [(ml_dtypes.bfloat16, 3), (np.float16, 1), (np.float32, 2)]
)
def test_any_type_and_sharding_give_a_file_that_runs_without_us(
    tmp_path, dtype, shards
):
    folder = checkpoints.save(tmp_path, dtype=dtype, shards=shards)
    # Mistral's repositories have a second copy in another layout.
    (folder / "consolidated.safetensors").write_text("not read")
    logits = plain_logits(convert(folder) / "model.onnx")
    np.testing.assert_allclose(logits, checkpoints.logits(LLAMA, TOKENS), atol=2e-4)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.05), (4, 0.4)])
@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_fewer_bits_stay_close_and_equal_those_from_an_onnx_file(
    tmp_path, name, bits, most
):
    family = FAMILIES[name]
    direct = convert(checkpoints.save(tmp_path / "direct", family), bits)
    logits = plain_logits(direct / "model.onnx")
    expected = checkpoints.logits(family, TOKENS)
    assert 0 < (logits - expected).std() / expected.std() < most
    in_f32 = convert(checkpoints.save(tmp_path / "f32", family))
    quantise_file(in_f32 / "model.onnx", tmp_path / "q.onnx", bits, False, print)
    np.testing.assert_array_equal(plain_logits(tmp_path / "q.onnx"), logits)


def test_tied_embeddings_are_stored_once(tmp_path):
    family = FAMILIES["qwen3"]
    tensors = checkpoints.tensors_of(family)
    size = sum(each.nbytes for each in tensors.values())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    folder = convert(checkpoints.save(tmp_path, family, tensors))
    rotary_tables = checkpoints.POSITIONS * HEAD * 4
    stored = (folder / "model.onnx_data").stat().st_size - rotary_tables
    assert stored < size + tensors["lm_head.weight"].nbytes / 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"residual_multiplier": 0.2}, "unknown key 'residual_multiplier'"),
        ({"quantization_config": {"bits": 4}}, "unknown key 'quantization_config'"),
        ({"sliding_window": 64}, "unknown key 'sliding_window'"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "novel"}}, "novel"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"model_type": "granite"}, "granite"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"head_dim": 8}, "multiple of 16"),
    ],
)
def test_a_key_that_is_not_understood_is_named(changes, cause):
    with pytest.raises(Unsupported, match=cause):
        parse_config(checkpoints.config_of(**changes))


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "factor", "full_attention"]), inner)
    ),
    max_leaves=4,
)
_KEYS = [*checkpoints.config_of(), "layer_types", "rope_parameters", "no_rope_layers"]


@given(st.sampled_from(list(FAMILIES)), st.sampled_from(_KEYS), _JSON)
def test_any_value_in_a_config_is_understood_or_refused(name, key, value):
    try:
        config = parse_config(checkpoints.config_of(FAMILIES[name], **{key: value}))
    except Unsupported as error:
        assert len(str(error)) < 500
    else:
        assert config.head_size % 16 == 0 and config.window(0) != 0


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({NORM: None}, LoadError, f"lacks 1 weights .*{NORM}"),
        ({NORM: np.ones(63)}, LoadError, rf"{NORM}.*shape \[64\], got \[63\]"),
        ({NORM: np.full(64, np.nan)}, LoadError, f"{NORM}.* NaN"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(96)}, Unsupported, "up_proj.bias"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones(1)}, Unsupported, "layers.2"),
    ],
)
def test_no_weight_is_made_up_or_left_out(tmp_path, changes, error, cause):
    tensors = checkpoints.tensors_of() | changes
    checkpoints.save(
        tmp_path, tensors={n: t for n, t in tensors.items() if t is not None}
    )
    with pytest.raises(error, match=cause):
        convert(tmp_path)


def test_a_head_that_contradicts_the_config_is_not_guessed_at(tmp_path):
    with pytest.raises(LoadError, match="set tie_word_embeddings to false"):
        convert(checkpoints.save(tmp_path, tie_word_embeddings=True))


def test_integer_weights_are_not_read_as_floats(tmp_path):
    with pytest.raises(Unsupported, match="of type I8"):
        convert(checkpoints.save(tmp_path, dtype=np.int8))


def _point_outside(shard):
    index = shard.with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "cut short"),
        (lambda shard: shard.write_text("version https://git-lfs"), "git lfs pull"),
        (os.unlink, "model-1.safetensors: No such file"),
        (_point_outside, "outside the model's folder"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, cause):
    damage(checkpoints.save(tmp_path, shards=2) / "model-1.safetensors")
    with pytest.raises(LoadError, match=cause):
        convert(tmp_path)
