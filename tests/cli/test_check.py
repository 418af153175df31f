import json
import shlex
import subprocess

import pytest

from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.cli.measure.timing import Speed, Stopwatch
from mlserver_onnx_openvino.core.resources import has_precision
from tests.support import graphs, hub
from tests.support.graphs import model, node, tensor
from tests.support.server import MLSERVER, Server

MIXED = model(
    [node("Neg", "x", "negated"), node("Det", "negated", "y")],
    [tensor("x", shape=["n", "k", "k"])],
    [tensor("y")],
)


def test_its_settings_and_its_request_work_on_a_server(tmp_path, capsys):
    path = graphs.save(tmp_path, MIXED, "it's mine.onnx")
    assert main(["check", str(path), "--json", "--shape", "x=1x9x9"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["operators_off_openvino"] == {"Det": 1}
    assert findings["timed_shapes"] == {"x": [1, 9, 9]}
    assert list(findings["speed"]) == [
        "OpenVINOExecutionProvider",
        "CPUExecutionProvider",
    ]
    (tmp_path / "model-settings.json").write_text(json.dumps(findings["settings"]))
    _, url, _, body = shlex.split(findings["curl"])
    with Server(tmp_path, model_repository_implementation=None) as server:
        reply = server.wait().post(url.removeprefix("http://127.0.0.1:8080"), data=body)
    assert reply.json()["outputs"][0]["data"] == [0]


def test_a_picture_model_is_timed_at_a_real_size_and_its_advice_is_in_its_settings(
    tmp_path, capsys, monkeypatch
):
    async def time(_, backend, to_beat=0):
        is_on_cpu = backend.info.placement.provider.startswith("CPU")
        return Speed(
            1, 1, 1 + is_on_cpu + {8: 1, 32: -0.5}.get(backend.info.max_batch_size, 0)
        )

    monkeypatch.setattr(Stopwatch, "time", time)
    path = graphs.save(tmp_path, graphs.adder(1, ["n", "c", "h", "w"]))
    assert main(["check", str(path), "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["timed_shapes"] == {"x": [1, 3, 224, 224]}
    settings = findings["settings"]
    assert settings["max_batch_size"] == findings["batching"]["requests"] == 8
    assert settings["parameters"]["extra"] == {"providers": ["CPUExecutionProvider"]}


@pytest.mark.skipif(not has_precision("bf16"), reason="this CPU has no bf16")
def test_the_gain_of_bf16_is_reported_but_not_advised(tmp_path, capsys, monkeypatch):
    async def time(_, backend, to_beat=0):
        return Speed(1, 1, 1.75 if backend.info.placement.precision == "bf16" else 1)

    monkeypatch.setattr(Stopwatch, "time", time)
    assert main(["check", str(graphs.save(tmp_path, graphs.heavy(32)))]) == 0
    printed = capsys.readouterr().out
    assert "bf16       1.75x the throughput. `optimize`" in printed
    assert "precision" not in printed


def test_a_task_is_timed_and_called_through_its_pipeline(tmp_path, capsys, monkeypatch):
    async def time(*_):
        return Speed(1, 1, 1)

    monkeypatch.setattr(Stopwatch, "time", time)
    folder = hub.save(
        tmp_path / "m", hub.encoder(), config={"n_positions": 300}, pooling={}
    )
    assert main(["check", str(folder), "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["timed_shapes"]["input_ids"][1] > 30
    _, url, _, body = shlex.split(findings["curl"])
    assert url.endswith("/m/generate") and list(json.loads(body)) == ["text_input"]
    assert "max_batch_size" not in findings["settings"]


def test_the_table_says_why_batching_is_unsafe(tmp_path):
    graphs.save(tmp_path / "2", graphs.unary("Softmax", shape=["n", 2], axis=0))
    command = [MLSERVER + "-onnx-openvino", "check", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Input      x  FP32 [-1, 2]" in run.stdout
    assert "not safe: its rows depend on each other" in run.stdout
    assert "timing" in run.stderr


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("absent.onnx", [], "does not exist"),
        ("junk.onnx", [], "corrupt"),
        ("model.onnx", ["--shape", "z=1"], "expected an input among ['x']"),
        ("model.onnx", ["--shape", "x=1"], "expected shape [-1, -1, -1]"),
    ],
)
def test_what_cannot_be_served_exits_with_one(tmp_path, capsys, file, options, message):
    graphs.save(tmp_path, MIXED)
    (tmp_path / "junk.onnx").write_bytes(b"junk")
    assert main(["check", str(tmp_path / file), "--json", *options]) == 1
    assert message in json.loads(capsys.readouterr().out)["error"]
