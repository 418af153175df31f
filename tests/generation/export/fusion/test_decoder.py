"""Fused decoders, held against the graphs that they were made from."""

import asyncio
import contextlib
import copy
import logging

import onnx
import pytest

from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.generation.export.verification import verifier
from tests.support import generators, hub, llamas
from tests.support.llamas import FAMILIES, Family

# They end at different steps, and pass the windows and several widths of the cache.
CROWD = {"a": 140, "hello": 5, "the quick brown fox": 33, "lorem ipsum " * 25: 90}


async def assert_greedy_in_a_crowd(model, graph):
    async with contextlib.aclosing(model.stream("z", max_tokens=1000)) as early:
        await anext(early)
        calls = (model.generate(p, max_tokens=count) for p, count in CROWD.items())
        for prompt, text in zip(CROWD, await asyncio.gather(*calls), strict=True):
            assert llamas.is_greedy(graph, prompt, text)
    assert not model.backend.statistics().counts["batch_reruns"]


def served_graph(model):
    engine = model.backend._runner  # noqa: SLF001
    (path,) = engine._workspace.path.glob("*cpu.onnx")  # noqa: SLF001
    return engine.plan.layout, onnx.load(path, load_external_data=False).graph


@pytest.mark.parametrize("name", [*FAMILIES, "fused already"])
async def test_each_family_is_fused_and_batches_at_any_lengths(
    load_here, tmp_path, name
):
    graph = llamas.decoder(FAMILIES.get(name, Family()), is_fused=name not in FAMILIES)
    model = await load_here(None, llamas.save(tmp_path / "m", graph), providers=[CPU])
    layout, served = served_graph(model)
    assert layout.is_in_place and layout.takes_mixed_batches and layout.takes_chunks
    assert not {"Softmax", "Expand"} & {node.op_type for node in served.node}
    await assert_greedy_in_a_crowd(model, graph)


async def test_projections_are_packed_and_a_tied_table_is_stored_once(
    load_here, tmp_path
):
    model = await load_here(None, llamas.save(tmp_path / "m"), providers=[CPU])
    _, served = served_graph(model)
    kinds = [node.op_type for node in served.node]
    assert kinds.count("MatMul") == 4 * llamas.LAYERS
    assert "Pow" not in kinds and "SkipSimplifiedLayerNormalization" in kinds
    tables = [t for t in served.initializer if generators.VOCABULARY in t.dims[-2:-1]]
    assert len(tables) == 2 and tables[0].external_data == tables[1].external_data


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        (Family(gap=400), None, "mask is not a causal window"),
        (Family(), {}, "how many positions"),
    ],
)
async def test_a_graph_that_does_not_match_is_served_as_it_is(
    load_here, tmp_path, caplog, family, config, reason
):
    caplog.set_level(logging.INFO)
    folder = llamas.save(tmp_path / "m", graph := llamas.decoder(family))
    if config is not None:
        hub.write(folder, config=config)
    model = await load_here(None, folder, providers=[CPU])
    assert not served_graph(model)[0].is_in_place and reason in caplog.text
    prompt = "abcdefg" * 70
    assert llamas.is_greedy(graph, prompt, await model.generate(prompt, max_tokens=30))


async def test_a_fused_form_that_computes_something_else_is_not_served(
    load_here, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    graph = llamas.decoder()
    # The patterns take any two slices of a head for its halves.
    for node in graph.graph.node:
        if node.op_type == "Neg":
            source = next(n for n in graph.graph.node if n.output == node.input)
            source.input[1:3] = graph.graph.node[
                list(graph.graph.node).index(source) - 1
            ].input[1:3]
    model = await load_here(None, llamas.save(tmp_path / "m", graph), providers=[CPU])
    assert "the fused form fails: the logits differ" in caplog.text
    assert llamas.is_greedy(
        graph, "hello", await model.generate("hello", max_tokens=20)
    )


@pytest.mark.parametrize(("seconds", "winner"), [((2, 1), CPU), ((1, 4), OPENVINO)])
async def test_by_default_the_faster_provider_serves_and_says_so(
    load_here, tmp_path, monkeypatch, caplog, seconds, winner
):
    original = verifier.seconds_per_request

    def timed(decoder, trials):
        assert original(decoder, trials) > 0
        return seconds[decoder.layout.is_in_place]

    monkeypatch.setattr(verifier, "seconds_per_request", timed)
    model = await load_here(None, llamas.save(tmp_path / "m"))
    assert (model.placement.provider, model.placement.fallback_reason) == (winner, None)
    assert f"{max(seconds)}.00 times as fast" in model.placement.provider_reason
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    await assert_greedy_in_a_crowd(model, llamas.decoder())


async def test_openvino_serves_if_it_is_asked_for(load_here, tmp_path):
    model = await load_here(None, llamas.save(tmp_path / "m"), providers=[OPENVINO])
    assert (model.placement.provider, model.placement.provider_reason) == (
        OPENVINO,
        None,
    )


async def test_a_folder_from_onnxruntime_genai_s_builder_serves_as_it_is(
    load_here, tmp_path
):
    graph, folder = llamas.decoder(is_fused=True), tmp_path / "m"
    built = copy.deepcopy(graph)
    for value in built.graph.input[3:]:
        value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    llamas.save(folder, built)
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink()
    own = {
        "context_length": 9999,
        "eos_token_id": [ord("q")],
        "decoder": {"head_size": llamas.HEAD},
    }
    hub.write(folder, genai_config={"model": own, "search": {"max_length": 9999}})
    model = await load_here(None, folder)
    assert served_graph(model)[0].takes_mixed_batches
    assert model.backend.info.task.max_length == generators.POSITIONS, (
        "its table's length"
    )
    text = await model.generate("hello", max_tokens=300)
    assert (
        llamas.is_greedy(graph, "hello", text + "q" * (len(text) < 300))
        and "q" not in text
    )
