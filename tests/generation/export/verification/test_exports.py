"""Which folders generate text, and what is said of the others."""

import numpy as np
import pytest

from mlserver_onnx_openvino.config.model_info import ModelKind
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.core.messages import InferRequest
from tests.support import generators, graphs, hub
from tests.support.graphs import longs, node, tensor

NO_TASK = {"type": "none"}
PAST = {
    f"past_key_values.0.{part}": np.zeros(
        (1, generators.KV_HEADS, 0, generators.HEAD), np.float32
    )
    for part in ("key", "value")
}
COMMAND = "optimum-cli export onnx --model NAME --task text-generation-with-past"
CHOSEN = {"type": "text_generation"}
TOKENS = {
    "input_ids": longs(*b"hello")[None],
    "attention_mask": np.ones((1, 5), np.int64),
    "position_ids": np.arange(5)[None],
}


async def next_letter(model, **inputs):
    result = await model.infer(InferRequest("test", inputs, {}, True, 1e9))
    assert result.outputs["logits"].shape == (1, 5, generators.VOCABULARY)
    return chr(result.outputs["logits"][0, -1].argmax())


def with_unknown_input():
    model = generators.decoder_only()
    model.graph.input.append(tensor("style", shape=[1]))
    model.graph.node[-1].output[0] = "plain"
    model.graph.node.append(node("Add", "plain style", "logits"))
    return model


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (generators.decoder_only(has_cache=False), "it has no KV cache"),
        (generators.decoder_only(forgets=True), "other logits with its cache"),
        (with_unknown_input(), r"no value for its inputs \['style'\]"),
    ],
)
async def test_a_graph_that_cannot_be_driven_fails_with_the_export_command(
    load_here, tmp_path, graph, cause
):
    with pytest.raises(LoadError, match=f"{cause}.*{COMMAND}"):
        await load_here(graph, generators.save_files(tmp_path), pipeline=CHOSEN)


@pytest.mark.parametrize(
    ("missing", "cause"),
    [("decoder_with_past_model", "no KV cache"), ("decoder_model", "no decoder_model")],
)
async def test_an_export_that_lacks_a_part_fails_with_the_export_command(
    load_here, tmp_path, missing, cause
):
    folder = generators.save_encoder_decoder(tmp_path / "m")
    (folder / f"{missing}.onnx").unlink()
    with pytest.raises(LoadError, match=f"{cause}.*{COMMAND}"):
        await load_here(None, folder)


async def test_another_pipeline_needs_one_part_to_be_named(load_here, tmp_path):
    folder = generators.save_encoder_decoder(tmp_path / "m")
    with pytest.raises(LoadError, match=r"text_to_text needs one graph.*encoder_model"):
        await load_here(None, folder, pipeline={"type": "text_to_text"})


async def test_a_language_model_without_a_cache_still_serves_its_graph(
    load_here, tmp_path
):
    folder = generators.save_decoder_only(tmp_path / "m", has_cache=False)
    hub.write(folder, config={"architectures": ["LlamaForCausalLM"]})
    model = await load_here(None, folder)
    assert await next_letter(model, **TOKENS) == generators.expected("hello", 1)
    with pytest.raises(InvalidRequest, match=f"no KV cache.*{COMMAND}"):
        model.backend.info.is_for_graph(["text_input"])


@pytest.mark.parametrize("is_broken", [False, True])
async def test_a_generator_s_graph_is_served_if_asked_for_or_if_its_task_fails(
    load_here, tmp_path, is_broken
):
    folder = generators.save_decoder_only(tmp_path / "m")
    if is_broken:
        hub.write(folder, generation_config={"forced_bos_token_id": 9999})
    model = await load_here(None, folder, pipeline=None if is_broken else NO_TASK)
    assert await next_letter(model, **TOKENS, **PAST) == generators.expected("hello", 1)
    info = model.backend.info
    assert info.kind is ModelKind.GRAPH
    assert "names token 9999" in info.task_problem if is_broken else not info.detection


async def test_a_generator_refuses_its_graph_s_tensors_and_takes_token_ids(
    load_here, tmp_path
):
    model = await load_here(None, generators.save_decoder_only(tmp_path / "m"))
    with pytest.raises(InvalidRequest, match=r'"pipeline": ."type": "none"'):
        await model(**TOKENS, **PAST)
    inputs = {
        "input_ids": TOKENS["input_ids"].astype(np.uint32),
        "sequence_length": np.uint32([[TOKENS["input_ids"].size]]),
        "max_output_len": np.uint32([[1]]),
    }
    result = await model.infer(InferRequest("id", inputs, {}, True, 1e9))
    letter = generators.expected("hello", 1)
    assert chr(result.outputs["output_ids"].item()) == letter


async def test_a_step_gives_only_the_last_logits_and_the_new_entries(
    load_here, tmp_path
):
    graphs.save(tmp_path / "m", generators.decoder_only())
    model = await load_here(None, generators.save_files(tmp_path / "m"), fallback=False)
    step = model.backend._runner.plan.stages["step"]  # noqa: SLF001
    assert not step.off_openvino and not step.guards.float_limits
    first, later = step.samples
    assert first.inputs["input_ids"].shape == (1, 3)
    assert first.outputs["logits"].shape == (1, 1, generators.VOCABULARY)
    assert later.inputs["past_key_values.0.key"].shape[2] == 3
    assert later.outputs["past_key_values.0.key"].shape[2] == 1
