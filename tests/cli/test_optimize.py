"""The whole command. Speeds are dictated here, as no test may depend on a clock."""

import asyncio
import hashlib
import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.cli.measure import choices
from mlserver_onnx_openvino.cli.measure.timing import Speed, Stopwatch
from mlserver_onnx_openvino.cli.optimize import conversions as forms
from mlserver_onnx_openvino.core import child
from mlserver_onnx_openvino.core.resources import cpu_name, has_precision
from mlserver_onnx_openvino.loading.verified import VerifiedModel
from tests.conftest import in_this_process
from tests.support import graphs, hub, llamas, v2, whisper
from tests.support.graphs import model, node, tensor
from tests.support.server import Server, eventually

WIDTH = 32
_random = np.random.default_rng(0)
ROWS = _random.uniform(0, 1, (30, WIDTH))


def network():
    """Its second layer takes one huge value, so INT8 has no steps for the rest."""
    weights = _random.normal(0, 0.3, (3, WIDTH, WIDTH)).astype(np.float32)
    weights[0, :, 0], weights[1, 0] = 1000, 0
    layers = [("x", "h"), ("h", "g"), ("g", "y")]
    return model(
        [
            node("MatMul", f"{source} w{n}", result, name=f"layer{n}")
            for n, (source, result) in enumerate(layers)
        ],
        [tensor("x", shape=["n", WIDTH])],
        [tensor("y", shape=["n", WIDTH])],
        **{f"w{n}": weight for n, weight in enumerate(weights)},
    )


@pytest.fixture
def optimize(monkeypatch, capsys):
    """`gain_of` gets a model's `ModelInfo`, and whether it is quantised."""
    monkeypatch.setattr(child, "run_child", in_this_process)
    monkeypatch.setattr(choices, "has_precision", lambda _: False)
    plans, original = [], VerifiedModel.lent

    def lent(verified, *settings):
        plans.append(verified.plan)
        return original(verified, *settings)

    monkeypatch.setattr(VerifiedModel, "lent", lent)

    def run(gain_of, *arguments, code=0):
        async def time(_, backend, to_beat=0):
            is_quantised = plans[-1].tolerance.overall
            return Speed(100, 1, gain_of(backend.info, is_quantised))

        monkeypatch.setattr(Stopwatch, "time", time)
        assert main(["optimize", *map(str, arguments)]) == code
        return capsys.readouterr()

    return run


def on_cpu(info):
    return info.placement.provider.startswith("CPU")


def digest(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]


def test_int8_wins_once_its_worst_layer_is_in_float_and_rolls_out(optimize, tmp_path):
    home = tmp_path / "models/m"
    graphs.save(home / "1", network()).chmod(0o600)
    (home / "1").chmod(0o750)
    graphs.save_settings(home, {"max_queue": 77})
    np.savez(samples := tmp_path / "rows.npz", np.concatenate([ROWS, ROWS]))
    before, request = digest(home), v2.plain(x=ROWS[:4].astype(np.float32))

    def gain_of(info, is_quantised):
        return 1 + is_quantised * (1 + on_cpu(info)) + (info.instances == 1)

    with Server(tmp_path / "models") as server:
        exact = v2.read(server.wait().post("/v2/models/m/infer", json=request))["y"]
        arguments = home, "--samples", samples, "--output", home / "2", "--json"
        report = json.loads(optimize(gain_of, *arguments, "--min-agreement", 0.97).out)
        eventually(lambda: server.get("/v2/models/m").json()["versions"] == ["1", "2"])
        reply = server.post("/v2/models/m/infer", json=request)
        assert server.get("/v2/models/m").json()["parameters"]["provider"][:3] == "CPU"
        assert "ERROR" not in server.log
    assert 0 < np.abs(v2.read(reply)["y"] - exact).max() < 0.05 * np.abs(exact).max()
    winner, by_name = report["winner"], {c.get("form"): c for c in report["candidates"]}
    assert not any(by_name[f"{kind} INT8"]["agrees"] for kind in ("static", "dynamic"))
    assert winner["layers_in_float"] in (["layer1"], ["layer1", "layer2"])
    assert winner["agreement"]["mean"] > 0.97
    assert report["samples"] == {"calibration": 10, "judging": 20}
    assert "30 different samples, and 300 are wanted" in report["warnings"][0]
    assert report["measured_on"]["cpu"] == cpu_name() != ""
    assert json.loads((home / "2/optimize-report.json").read_text()) == report
    modes = {path.stat().st_mode & 0o777 for path in (home / "2").iterdir()}
    assert (modes, (home / "2").stat().st_mode & 0o777) == ({0o600}, 0o750)
    extra = {"providers": ["CPUExecutionProvider"], "instances": 1}
    written = json.loads((home / "2/model-settings.json").read_text())
    assert written == {"parameters": {"extra": extra}}
    assert [entry for entry in digest(home) if entry[0].parent.name != "2"] == before


def test_without_samples_the_numbers_are_kept_and_the_folder_is_whole(
    optimize, tmp_path
):
    source = hub.save(tmp_path / "m", hub.encoder(), "onnx/model.onnx", config={})
    hub.write(source, modules=hub.modules("Pooling"), pooling={"pooling_mode": "max"})
    (source / "model.safetensors").touch()
    output = tmp_path / "elsewhere/faster"
    printed = optimize(lambda info, _: 1 + on_cpu(info), source, "--output", output)
    assert "INT8" not in printed.out.replace("INT8 is not tried", "")
    assert "The winner is as given, CPU provider" in printed.out
    assert "timing as given, OpenVINO" in printed.err
    assert sorted(path.name for path in output.parent.rglob("*")) == [
        *("1_Pooling", "config.json", "config.json", "faster", "model-settings.json"),
        *("model.onnx", "modules.json", "optimize-report.json", "tokenizer.json"),
    ]
    with Server(output.parent) as server:
        reply = server.wait().post(
            "/v2/models/faster/generate", json={"text_input": "a b"}
        )
    assert_allclose(reply.json()["embedding"], [0, 0, 1, 1, 1, 1, 0, 0])


@pytest.mark.skipif(not has_precision("bf16"), reason="this CPU has no bf16")
@pytest.mark.parametrize("kind", ["graph", "whisper"])
def test_bf16_needs_no_samples_and_changes_only_the_settings(
    optimize, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(choices, "has_precision", has_precision)
    source, output = tmp_path / "m/1", tmp_path / "m/2"
    if kind == "graph":
        graphs.save(source, graphs.heavy(WIDTH, layers=2))
    else:
        whisper.save(source)

    def gain_of(info, _):
        return 1 + (info.placement.precision == "bf16")

    arguments = source.parent, "--output", output, "--json"
    winner = json.loads(optimize(gain_of, *arguments).out)["winner"]
    assert winner["form"] == "bf16" and winner["agreement"]["mean"] > 0.99
    written = json.loads((output / "model-settings.json").read_text())
    assert written["parameters"]["extra"] == {"precision": "bf16"}
    assert all(
        graph.read_bytes() == (output / graph.name).read_bytes()
        for graph in source.glob("*.onnx")
    )


@pytest.mark.skipif(not has_precision("bf16"), reason="this CPU has no bf16")
def test_bf16_does_not_win_unless_it_agrees(optimize, tmp_path, monkeypatch):
    monkeypatch.setattr(choices, "has_precision", has_precision)
    graphs.save(tmp_path / "m", graphs.heavy(WIDTH, layers=2))
    arguments = tmp_path / "m", "--output", tmp_path / "2", "--min-agreement", 1
    printed = optimize(lambda _, rounds: 1 + rounds, *arguments, "--json")
    report = json.loads(printed.out)
    (bf16,) = (each for each in report["candidates"] if each.get("form") == "bf16")
    assert bf16["gain"] == 2 and not bf16["agrees"] and not report["winner"]


def test_the_winner_takes_widths_that_no_sample_has(optimize, tmp_path):
    graphs.save(tmp_path / "m/1", graphs.adder(1))
    np.savez(samples := tmp_path / "rows.npz", ROWS)

    def gain_of(info, _):
        return 1 + on_cpu(info) + 9 * (info.signature.inputs[0].shape[1] == WIDTH)

    optimize(
        gain_of, tmp_path / "m", "--samples", samples, "--output", tmp_path / "m/2"
    )
    (x,) = onnx.load(tmp_path / "m/2/model.onnx").graph.input
    assert [d.dim_param for d in x.type.tensor_type.shape.dim] == ["n", "k"]


def test_nothing_is_written_if_nothing_is_better_or_time_runs_out(
    optimize, tmp_path, monkeypatch
):
    async def never(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(forms, "_convert", never)
    path = graphs.save(tmp_path / "m", graphs.adder(1))
    arguments = path, "--output", tmp_path / "m/2", "--max-minutes", 0.08
    printed = optimize(lambda info, _: 1 + 0.07 * on_cpu(info), *arguments)
    assert (
        "nothing was written" in printed.out and "time of --max-minutes" in printed.out
    )
    assert list((tmp_path / "m").iterdir()) == [path]


@pytest.mark.parametrize(
    ("output", "samples", "words"),
    [
        ("m/1", None, "exists already"),
        ("m/1/inner", None, "within the version"),
        ("m/2", "absent.txt", "cannot read"),
        ("m/2", "texts.txt", "these are texts, but the model takes ['x']"),
        ("m/2", "wrong.jsonl", "refuses every sample, such as"),
    ],
)
def test_a_mistake_is_named(optimize, tmp_path, output, samples, words):
    graphs.save(tmp_path / "m/1", graphs.adder(1, ["n", 2]))
    (tmp_path / "texts.txt").write_text("a cat")
    (tmp_path / "wrong.jsonl").write_text('{"x": [[1, 2, 3]]}')
    given = ["--samples", tmp_path / samples] if samples else []
    arguments = tmp_path / "m", "--output", tmp_path / output, "--json", *given
    assert words in json.loads(optimize(None, *arguments, code=1).out)["error"]


@pytest.mark.parametrize("weights", ["int8", "int4", None])
def test_a_generator_gets_smaller_weights_and_is_judged_by_next_tokens(
    optimize, tmp_path, weights
):
    home = llamas.save(tmp_path / "m/1").parent
    graphs.save_settings(home, {"providers": ["CPUExecutionProvider"]})
    # What was asked for is written even if it is slower. The search needs a gain.
    options = ["--weights", weights] if weights else ["--min-agreement", "0.97"]
    gain = 0.5 if weights else 2
    printed = optimize(
        lambda _, is_quantised: gain if is_quantised else 1,
        *(home, "--output", home / "2", "--json", *options),
    )
    report = json.loads(printed.out)
    winner, is_coarse = report["winner"], weights == "int4"
    assert winner["form"] == f"{4 if is_coarse else 8}-bit weights"
    assert (winner["agreement"]["kl_divergence"] > 0.005) == is_coarse
    assert 0.5 < winner["agreement"]["same_next_token"] < 1
    assert any("agrees less" in line for line in report["warnings"]) or not is_coarse
    written = onnx.load(home / "2/model.onnx")
    assert ("MatMulNBits" in {each.op_type for each in written.graph.node}) == is_coarse


def test_weights_are_refused_for_a_model_that_generates_nothing(optimize, tmp_path):
    graphs.save(tmp_path / "m", network())
    arguments = tmp_path / "m", "--output", tmp_path / "n", "--weights", "int8"
    assert "is for models that generate text" in optimize(None, *arguments, code=1).err
