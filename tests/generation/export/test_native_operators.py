"""A load puts our operators into a quantised decoder, and verifies them."""

import logging

import numpy as np
import onnx
import pytest

from mlserver_onnx_openvino.conversion.weights import quantise_file, quantise_weights
from mlserver_onnx_openvino.generation.decoder import Prompt
from mlserver_onnx_openvino.generation.export.native_operators import products
from mlserver_onnx_openvino.graph import external_data, storage
from mlserver_onnx_openvino.native import library
from tests.support import checkpoints, generators, llamas

TOKENS = np.random.default_rng(0).integers(97, 123, size=300).tolist()
FASTEST = library.instruction_sets()[0]


def logits_of(model):
    decoder = model.backend._runner.decoder  # noqa: SLF001
    cache, logits = decoder.prefill(Prompt([], TOKENS[:-3]), gives_all_logits=True)
    steps = [decoder.step(cache, [token]) for token in TOKENS[-3:]]
    return np.concatenate([logits, *steps])


def error_of(actual, expected):
    return (actual - expected).std() / expected.std()


def served_operators(model):
    spec = model.backend.source.spec()
    graph = onnx.load(spec.workspace / "step-native.cpu.onnx", load_external_data=False)
    return {node.op_type for node in graph.graph.node}


@pytest.fixture
def _small_weights_in_files(monkeypatch):
    """Only weights in a file are packed where they lie."""
    for module in (storage, external_data):
        monkeypatch.setattr(module, "MIN_EXTERNAL_BYTES", 1024)


@pytest.mark.parametrize("name", checkpoints.FAMILIES)
async def test_each_family_gets_them_and_keeps_its_logits(load_here, tmp_path, name):
    family = checkpoints.FAMILIES[name]
    model = await load_here(None, checkpoints.converted(tmp_path / "m", 8, family))
    assert model.placement.native_operators == FASTEST
    assert model.backend._runner.plan.layout.is_exact  # noqa: SLF001
    assert error_of(logits_of(model), checkpoints.logits(family, TOKENS)) < 0.05
    replaced = {"GroupQueryAttention", "MatMulIntegerToFloat", "Sigmoid"}
    assert not replaced & served_operators(model)
    assert "SkipSimplifiedLayerNormalization" not in served_operators(model)


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "phi"])
async def test_an_export_gets_them_too(load_here, tmp_path, name):
    family = llamas.FAMILIES[name]
    graph = quantise_weights(llamas.decoder(family), 8)
    model = await load_here(None, llamas.save(tmp_path / "m", graph))
    assert model.placement.native_operators == FASTEST
    expected = llamas.logits(llamas.decoder(family), TOKENS)
    assert error_of(logits_of(model)[:, 97:123], expected[:, 97:123]) < 0.05


@pytest.mark.usefixtures("_small_weights_in_files")
@pytest.mark.parametrize("bits", [4, 8])
async def test_each_instruction_set_agrees_with_onnx_runtime_and_the_files_stay(
    load_here, tmp_path, bits
):
    folder = checkpoints.converted(tmp_path / "m", bits)
    files = {path: path.read_bytes() for path in folder.iterdir()}
    logits = {}
    for setting, expected in {False: None, "avx2": "avx2", True: FASTEST}.items():
        model = await load_here(None, folder, native_operators=setting)
        assert model.placement.native_operators == expected
        logits[setting] = logits_of(model)
    assert "MatMulNBits" not in served_operators(model)
    assert error_of(logits["avx2"], logits[False]) < 0.05
    assert error_of(logits[True], logits[False]) < 0.05
    assert files == {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.usefixtures("_small_weights_in_files")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "the logits differ"),
        ("missing", "no build for this CPU"),
        ("damaged", "Failed to load"),
    ],
)
async def test_without_a_working_library_onnx_runtime_s_operators_serve(
    load_here, tmp_path, monkeypatch, caplog, fault, reason
):
    folder = checkpoints.converted(tmp_path / "m", 8)
    expected = logits_of(await load_here(None, folder, native_operators=False))
    if fault == "wrong":
        pack = products.pack_bytes
        monkeypatch.setattr(products, "pack_bytes", lambda w, s: pack(w[::-1], s))
    else:
        monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    if fault == "damaged":
        library.library_path(FASTEST).write_text("not a library")
    with caplog.at_level(logging.INFO):
        model = await load_here(None, folder)
    assert model.placement.native_operators is None
    assert "does not use our native operators" in caplog.text and reason in caplog.text
    assert np.array_equal(logits_of(model), expected)


async def test_no_default_gives_an_8_bit_cache_to_a_model_that_computes_in_f32(
    load_here, tmp_path
):
    folder = checkpoints.converted(tmp_path / "f32")
    assert (await load_here(None, folder)).placement.native_operators is None
    (tmp_path / "m").mkdir()
    path = generators.save_files(tmp_path / "m") / "model.onnx"
    quantise_file(folder / "model.onnx", path, 4, True, lambda _: None)
    graph = onnx.load(path)
    for node in graph.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(graph, path)
    assert (await load_here(None, path.parent)).placement.native_operators is None
