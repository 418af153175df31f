"""A load holds its weights once, and is refused if they cannot fit."""

import os
import shutil

import numpy as np
import pytest

from mlserver_onnx_openvino.conversion.checkpoint.converter import CheckpointConverter
from mlserver_onnx_openvino.conversion.weights import quantise_weights
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import CPU
from mlserver_onnx_openvino.generation.export.verification import verifier
from mlserver_onnx_openvino.graph import storage
from mlserver_onnx_openvino.loading import cache, cache_entry, memory
from tests.loading.test_cache import loads, save  # noqa: F401
from tests.support import checkpoints, generators, hub, llamas
from tests.support.footprint import disk_bytes


@pytest.fixture
def sharing(loads, monkeypatch):  # noqa: F811
    """With this, the weights of the tests' tiny models count as large."""
    monkeypatch.setattr(cache_entry, "LARGE_WEIGHT_BYTES", 70_000)
    return loads


async def test_the_cache_and_each_load_share_one_copy_of_8_bit_weights(
    sharing, load_here, tmp_path
):
    tensors = checkpoints.tensors_of()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.tile(tensors[name], (200, 1))
    rows = len(tensors["lm_head.weight"])
    folder = checkpoints.save(tmp_path / "m", tensors=tensors, vocab_size=rows)
    CheckpointConverter(folder).convert(8, folder)
    (folder / "model.safetensors").unlink()
    original = (folder / "model.onnx_data").read_bytes()
    models = [await load_here(None, folder) for _ in range(2)]
    workspaces = [model.backend.source.spec().workspace for model in models]
    for workspace in workspaces:
        # This is the snapshot of the files beside the model, if they are this small.
        (workspace / "files.zip").unlink()
    assert disk_bytes(sharing.folder, *workspaces) < 1.15 * len(original)
    assert (
        sharing.verified == 1 and (folder / "model.onnx_data").read_bytes() == original
    )
    shutil.rmtree(sharing.folder)
    first, second = [await model.generate("a", max_tokens=4) for model in models]
    assert first == second


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 0x40
    file.unlink()
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda f: f.chmod(0o666)])
async def test_weights_beside_an_entry_are_checked_too(sharing, tmp_path, damage):
    await sharing.amount(folder := save(tmp_path / "m", 1))
    (weights,) = sharing.folder.glob("*.weights")
    assert weights.stat().st_mode & 0o77 == 0
    damage(weights)
    assert [await sharing.amount(folder) for _ in range(2)] == [1, 1]
    assert sharing.verified == 2


async def test_a_cache_on_another_file_system_gets_a_copy(
    sharing, tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    folder = save(tmp_path / "m", 1)
    assert [await sharing.amount(folder) for _ in range(2)] == [1, 1]
    assert sharing.verified == 1


async def test_a_graph_that_cannot_generate_gets_its_own_weights_back(
    load_here, tmp_path, monkeypatch
):
    """Verifying a generator makes 8-bit weights signed, where they lie."""
    monkeypatch.setattr(storage, "MIN_EXTERNAL_BYTES", 1000)
    graph = quantise_weights(llamas.decoder(), 8)
    folder = llamas.save(tmp_path / "m", graph)
    hub.write(folder, generation_config={"eos_token_id": "broken"})
    model = await load_here(None, folder, providers=[CPU])
    assert "eos_token_id" in model.backend.info.task_problem
    inputs = {value.name: np.zeros((1, 2, 0, 32), "f") for value in graph.graph.input}
    inputs |= dict.fromkeys(["input_ids", "attention_mask"], np.ones((1, 3), int))
    inputs["position_ids"] = np.arange(3)[None]
    logits = (await model(**inputs))["logits"][0]
    np.testing.assert_allclose(logits, llamas.logits(graph, [1] * 3), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "free", "message"),
    [
        ({}, 3e9, 'needs 4.3 GB of memory, and 3.0 GB is free. .*"providers".* 2.3 GB'),
        ({}, 1e9, "needs 4.3 GB of memory, and 1.0 GB is free. Allow more"),
        (
            checkpoints.config_of(),
            1e9,
            "needs 2.3 GB .*--weights int8` would need 800 MB",
        ),
    ],
)
async def test_a_load_that_cannot_fit_is_refused_before_it_starts(
    sharing, tmp_path, monkeypatch, config, free, message
):
    folder = hub.write(save(tmp_path / "m", 1), config=config)
    with (folder / "model.onnx_data").open("wb") as sparse:
        sparse.truncate(2_000_000_000)
    monkeypatch.setattr(memory, "free_memory", lambda: free)
    monkeypatch.setattr(memory, "is_in_memory", lambda _: False)
    with pytest.raises(LoadError, match=message):
        await sharing.amount(folder)
    assert sharing.verified == 0


async def test_a_provider_that_won_on_a_busy_machine_is_timed_again_on_a_quiet_one(
    sharing, load_here, tmp_path, monkeypatch
):
    folder = generators.save_decoder_only(tmp_path / "m")
    verifications = []
    for is_busy in (True, True, False, True):
        for module in (verifier, cache):
            monkeypatch.setattr(module, "is_machine_busy", lambda _, b=is_busy: b)
        await load_here(None, folder)
        verifications.append(sharing.verified)
    assert verifications == [1, 1, 2, 2]


async def test_a_large_decoder_is_never_opened_on_openvino(
    load_here, tmp_path, monkeypatch
):
    monkeypatch.setattr(verifier, "_MAX_TIMED_BYTES", 1000)
    model = await load_here(None, llamas.save(tmp_path / "m"))
    assert (
        model.placement.provider == CPU and "twice" in model.placement.provider_reason
    )
