"""A lower precision is used only where the settings ask for it and the CPU has it."""

import numpy as np
import pytest

from mlserver_onnx_openvino.core.resources import has_precision
from mlserver_onnx_openvino.engine import tuning
from tests.support import graphs, whisper
from tests.support.hub import texts

# This has more digits than bf16 holds.
X = np.full((1, 32), 1.001, np.float32)
needs_bf16 = pytest.mark.skipif(not has_precision("bf16"), reason="the CPU lacks bf16")


@pytest.mark.parametrize("precision", ["bf16", "f16"])
async def test_a_cpu_without_it_serves_in_f32_and_says_so(
    load_here, monkeypatch, caplog, precision
):
    monkeypatch.setattr(tuning, "has_precision", lambda name: name == "f32")
    loaded = await load_here(graphs.heavy(32, layers=2), precision=precision)
    assert loaded.placement.precision == "f32"
    assert np.array_equal((await loaded(x=X))["y"], X)
    assert f"this CPU has no {precision}, so it computes in f32" in caplog.text


@needs_bf16
async def test_only_the_setting_lowers_it(load_here):
    exact = await load_here(graphs.heavy(32, layers=2))
    rounded = await load_here(graphs.heavy(32, layers=2), precision="bf16")
    assert [m.placement.precision for m in (exact, rounded)] == ["f32", "bf16"]
    assert np.array_equal((await exact(x=X))["y"], X)
    assert ((await rounded(x=X))["y"] == 1).all()


@needs_bf16
@pytest.mark.parametrize("providers", [None, ["OpenVINOExecutionProvider"]])
async def test_whisper_lowers_only_its_encoder(load_here, tmp_path, providers):
    folder = whisper.save(tmp_path / "m")
    loaded = await load_here(None, folder, precision="bf16", providers=providers)
    runners = loaded.backend._runner._runners  # noqa: SLF001
    assert sorted(each.placement.precision for each in runners) == [
        "bf16",
        "f32",
        "f32",
    ]
    assert loaded.placement.precision == "bf16"
    audio = whisper.encoded(whisper.syllables(whisper.LOW))
    assert (await loaded(audio=texts(audio)))["text_output"][0] == "aé".encode()
