"""Where a network that rounds at every layer is served."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime.quantization import quantize_dynamic

from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.core.resources import cpu_name
from tests.support import graphs
from tests.support.graphs import chain, node

WIDTH, LAYERS = 64, 8


def quantised(folder, reduce_range=True):
    random, names = (
        np.random.default_rng(0),
        ["x", *map("h{}".format, range(1, LAYERS)), "y"],
    )
    nodes, weights = [], {}
    for n in range(LAYERS):
        weights[f"w{n}"] = random.normal(0, 0.2, (WIDTH, WIDTH)).astype("f")
        nodes += [
            node("MatMul", f"{names[n]} w{n}", f"p{n}"),
            node("Tanh", f"p{n}", names[n + 1]),
        ]
    path = graphs.save(folder, chain(nodes, ["n", 200, WIDTH], **weights))
    quantize_dynamic(onnx.load(path), path, reduce_range=reduce_range)
    return path


def write_report(path, cpu, extra_bytes=0):
    size = path.stat().st_size + extra_bytes
    winner = {"form": "dynamic INT8", "provider": OPENVINO, "size_bytes": size}
    report = {"measured_on": {"cpu": cpu}, "winner": winner}
    path.with_name("optimize-report.json").write_text(json.dumps(report))


async def test_the_cpu_provider_serves_it_unless_openvino_was_chosen(
    load_here, tmp_path
):
    path = quantised(tmp_path / "m")
    served, x = await load_here(None, path.parent), np.ones((1, 200, WIDTH), "f")
    (wanted,) = onnxruntime.InferenceSession(path, providers=[CPU]).run(None, {"x": x})
    assert f'set "providers": ["{OPENVINO}"]' in served.placement.fallback_reason
    assert_allclose((await served(x=x))["y"], wanted, atol=1e-6)
    chosen = await load_here(None, path.parent, providers=[OPENVINO])
    assert chosen.placement.provider == OPENVINO


@pytest.mark.parametrize(
    ("cpu", "extra_bytes", "provider"),
    [(cpu_name(), 0, OPENVINO), ("another", 0, CPU), (cpu_name(), 1, CPU)],
    ids=["this CPU", "another CPU", "another graph"],
)
def test_a_verdict_of_optimize_holds_where_it_was_reached(
    open_model, tmp_path, cpu, extra_bytes, provider
):
    write_report(path := quantised(tmp_path / "m"), cpu, extra_bytes)
    assert open_model(path).placement.provider == provider


def test_a_version_that_was_made_with_vnni_needs_it(open_model, tmp_path, monkeypatch):
    write_report(path := quantised(tmp_path / "m", reduce_range=False), "another")
    monkeypatch.setattr("mlserver_onnx_openvino.verification.drift.has_vnni", bool)
    with pytest.raises(LoadError, match=r"on another, .* lacks VNNI\. Run `optimize`"):
        open_model(path)
