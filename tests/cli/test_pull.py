"""`pull` and `serve`, with the hub's real client on a cache of the test's own."""

import shlex
import sys
from pathlib import Path

import onnx
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.cli.pull.export import assets_of
from mlserver_onnx_openvino.cli.pull.selection import choose_graphs, companions
from mlserver_onnx_openvino.core.errors import LoadError
from tests.support import graphs, hub
from tests.support.server import Server, eventually, free_ports

COMMAND = Path(sys.executable).with_name("mlserver-onnx-openvino")
PARTS = ["encoder_model", "decoder_model", "decoder_with_past_model"]
POOLING = {"modules": hub.modules("Pooling"), "pooling": {"pooling_mode": "max"}}


def snapshot(cache, name):
    home, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(commit)
    (folder := home / "snapshots" / commit).mkdir(parents=True)
    return folder


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """The snapshot of an embedder that has its pooling only in its original."""
    cache = tmp_path / "hub"
    own = {"HF_HUB_CACHE": cache, "HF_ASSETS_CACHE": tmp_path / "assets"}
    for key, value in (own | {"HF_HUB_OFFLINE": 1}).items():
        monkeypatch.setenv(key, str(value))
        monkeypatch.setattr(constants, key, value)
    hub.write(snapshot(cache, "lab/tiny"), config={"other": 1}, **POOLING)
    folder = snapshot(cache, "port/tiny")
    config = {"architectures": ["BertModel"], "max_position_embeddings": 300}
    hub.save(folder, hub.encoder(), "onnx/model_quantized.onnx", config=config)
    external = {
        "save_as_external_data": True,
        "location": "w.data",
        "size_threshold": 99,
    }
    onnx.save(hub.encoder(), folder / "onnx/model.onnx", **external)
    (folder / "README.md").write_text("---\nbase_model: lab/tiny\n---\n")
    for name in ("model-settings.json", "config.pbtxt", "pipeline.py", "a.pkl"):
        (folder / name).write_text("{}")
    return folder


def pull(tmp_path, *options, name="port/tiny"):
    code = main(["pull", name, "--output", str(output := tmp_path / "out/m"), *options])
    files = (path for path in output.rglob("*") if path.is_file())
    return code, {path.relative_to(output).as_posix() for path in files}


def test_it_takes_one_graph_its_data_and_its_original_s_pooling(converted, tmp_path):
    own = {path.name for path in converted.glob("*.json")} - {"model-settings.json"}
    others = {"model.onnx", "w.data", "modules.json", "1_Pooling/config.json"}
    assert pull(tmp_path) == (0, own | others)
    assert "other" not in (tmp_path / "out/m/config.json").read_text()
    assert pull(tmp_path)[0] == 1, "a folder is never written over"


def test_a_model_with_weights_of_its_own_takes_no_other_s_pooling(converted, tmp_path):
    (converted / "model.safetensors").touch()
    _, files = pull(tmp_path, "--file", "model_quantized.onnx")
    assert (
        "model_quantized.onnx" in files and not {"modules.json", "model.onnx"} & files
    )


def test_a_pull_that_was_interrupted_leaves_nothing_to_serve(
    converted, tmp_path, capsys
):
    (home := assets_of("lab/tiny")).mkdir(parents=True)
    (home / "main.json").write_text('["modules.json", "sentence_bert_config.json"]')
    assert pull(tmp_path) == (1, set())
    assert "'sentence_bert_config.json' is not in the cache" in capsys.readouterr().err


def test_safetensors_alone_get_the_install_command(converted, tmp_path, capsys):
    (
        converted.parents[2]
        / "models--lab--tiny/snapshots"
        / converted.name
        / "model.safetensors"
    ).touch()
    assert pull(tmp_path, name="lab/tiny") == (1, set())
    assert "pip install '/path/to/checkout[export]'" in capsys.readouterr().err


def test_a_repository_brings_no_settings_or_code(converted, tmp_path, capsys):
    (converted / "onnx/model.onnx").unlink()
    graph = onnx.load(path := converted / "onnx/model_quantized.onnx")
    hidden = {"location": "json.py", "size_threshold": 99}
    onnx.save(graph, path, save_as_external_data=True, **hidden)
    assert pull(tmp_path) == (1, set()) and "as its weights" in capsys.readouterr().err
    folder = snapshot(tmp_path / "hub", "lab/odd")
    hub.write(folder, config={}, modules=[{"type": "os.system"}])
    (folder / "model.safetensors").touch()
    assert pull(tmp_path, name="lab/odd") == (1, set())
    assert "'os.system' is code of its own" in capsys.readouterr().err


def test_of_an_export_s_variants_only_the_plain_parts_are_taken():
    stems = [*PARTS, "decoder_model_merged"]
    names = [f"onnx/{stem}{end}.onnx" for stem in stems for end in ("", "_fp16")]
    assert sorted(choose_graphs(names, [])) == sorted(f"onnx/{p}.onnx" for p in PARTS)
    for unclear in (["a.onnx", "b.onnx"], ["cpu/model.onnx", "gpu/model.onnx"]):
        with pytest.raises(LoadError, match="pick one with --file"):
            choose_graphs(unclear, [])


_WORDS = ["config", ".json", "/", "1_Pooling", "..", ".py", "model-settings", "*"]


@given(st.lists(st.lists(st.sampled_from(_WORDS), max_size=5).map("".join)))
def test_no_companion_is_code_or_our_settings(names):
    for name in companions(names):
        assert Path(name).name == "config.json" and len(Path(name).parts) <= 2


def test_serve_takes_names_folders_and_files_and_prints_requests(converted, tmp_path):
    graphs.save(tmp_path / "adder/3", graphs.adder(1))
    file = graphs.save(tmp_path, graphs.adder(2), "lone.onnx")
    ports = free_ports(3)
    command = [COMMAND, "serve", "port/tiny", tmp_path / "adder", file]
    for option, port in zip(("", "grpc-", "metrics-"), ports, strict=True):
        command += [f"--{option}port", str(port)]
    unset = dict.fromkeys(["host", "http_port", "grpc_port", "metrics_port", "debug"])
    unset |= dict.fromkeys(["parallel_workers", "model_repository_implementation"])
    with Server(None, command=command, ports=ports, **unset) as server:
        eventually(lambda: "tiny serves text_embedding" in server.wait().log)
        assert f"Ready at {server.url}\n" in server.log
        lines = [line for line in server.log.splitlines() if line.startswith("  curl")]
        replies = [
            server.http.request("POST" if body else "GET", url, data=body and body[1])
            for _, url, *body in map(shlex.split, lines)
        ]
        assert len(replies) == 3 and not [r.text for r in replies if not r.ok]
        assert server.post(
            "/v1/embeddings", json={"model": "port/tiny", "input": "a"}
        ).ok
        assert server.get("/v2/models/adder").json()["versions"] == ["3"]
        server.process.terminate()
        assert server.process.wait(30) == 0 and not list(
            server.scratch.glob("mlserver-*")
        )


@pytest.mark.parametrize(
    ("targets", "cause"),
    [(["models/typo"], "does not exist"), (["models", "a.onnx"], "the only target")],
)
def test_serve_refuses_what_it_would_have_to_guess(
    tmp_path, monkeypatch, capsys, targets, cause
):
    graphs.save(tmp_path / "models/m", graphs.adder(1))
    graphs.save(tmp_path, graphs.adder(1), "a.onnx")
    monkeypatch.chdir(tmp_path)
    assert main(["serve", *targets]) == 1 and cause in capsys.readouterr().err
