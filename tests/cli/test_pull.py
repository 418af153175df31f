"""`pull` and `serve`, with the hub's real client on a cache of the test's own."""

import contextlib
import http.server
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import onnx
import psutil
import pytest
from huggingface_hub import constants
from huggingface_hub.hf_api import RepoFile
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.cli.pull.download_progress import download_status
from mlserver_onnx_openvino.cli.pull.kept import assets_of
from mlserver_onnx_openvino.cli.pull.selection import choose_graphs, companions
from mlserver_onnx_openvino.core.errors import LoadError
from tests.support import graphs, hub, voices
from tests.support.hub import snapshot
from tests.support.server import Server, eventually, free_ports, is_alive

COMMAND = Path(sys.executable).with_name("mlserver-onnx-openvino")
PARTS = ["encoder_model", "decoder_model", "decoder_with_past_model"]
POOLING = {"modules": hub.modules("Pooling"), "pooling": {"pooling_mode": "max"}}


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


def test_a_voice_comes_with_its_own_json(converted, tmp_path):
    folder = snapshot(tmp_path / "hub", "lab/voices")
    for name in ("ada", "bob"):
        voices.save(folder / "en", f"{name}.onnx")
    taken = pull(tmp_path, "--file", "en/bob.onnx", name="lab/voices")
    assert taken == (0, {"bob.onnx", "bob.onnx.json"})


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
    with_safetensors(tmp_path, "lab/plain")
    assert pull(tmp_path, name="lab/plain") == (1, set())
    assert "pip install '.[export]'" in capsys.readouterr().err


def with_safetensors(tmp_path, name, **config):
    folder = snapshot(tmp_path / "hub", name)
    hub.write(
        folder, config={"architectures": ["BertModel"], "model_type": "bert", **config}
    )
    (folder / "model.safetensors").touch()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"auto_map": {"AutoModel": "jina/bert--modeling.JinaBertModel"}},
            "code of its own",
        ),
        ({"architectures": ["CLIPVisionModelWithProjection"]}, "we know no task"),
        ({"architectures": ["VitsModel"]}, "text to speech"),
    ],
)
def test_no_export_is_tried_or_advised_that_cannot_be_right(
    converted, tmp_path, capsys, config, cause
):
    with_safetensors(tmp_path, "lab/odd", **config)
    assert pull(tmp_path, name="lab/odd") == (1, set())
    error = capsys.readouterr().err
    assert cause in error and "optimum-cli" not in error and "pip install" not in error


@pytest.mark.parametrize(
    ("missing", "unexpected", "cause"),
    [
        (["encoder.layer.0.output.dense.weight"], [], "lacks 1 weights"),
        ([], ["visual_projection.weight"], "would leave out"),
        (
            ["pooler.dense.bias"],
            ["cls.predictions.bias", "embeddings.position_ids"],
            None,
        ),
    ],
)
def test_no_weight_is_made_up_or_left_out(missing, unexpected, cause):
    from mlserver_onnx_openvino.cli.pull.optimum_export import check_weights

    model = types.SimpleNamespace(pooler="random")
    model.base_model = model
    report = {"missing_keys": missing, "unexpected_keys": unexpected}
    with pytest.raises(LoadError, match=cause) if cause else contextlib.nullcontext():
        check_weights(model, report)
        assert model.pooler is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_export_ends_with_its_pull_and_leaves_no_draft(converted, tmp_path, number):
    """These two modules stand for Optimum's, and export for ever or at once."""
    with_safetensors(tmp_path, "lab/plain")
    libraries = tmp_path / "libraries"
    (libraries / "optimum/exporters").mkdir(parents=True)
    (libraries / "transformers.py").write_text(
        "class PreTrainedModel:\n    from_pretrained = classmethod(print)"
    )
    exporter = libraries / "optimum/exporters/onnx.py"
    start = "import time\ndef main_export(source, output, **_):\n"
    start += "    open(output + '/model.onnx', 'w').close()\n"
    exporter.write_text(start + "    time.sleep(100)")
    command = [COMMAND, "pull", "lab/plain", "--output", tmp_path / "out"]
    variables = os.environ | {"PYTHONPATH": str(libraries)}

    def drafts():
        return list(assets_of("lab/plain").glob(".*/*/model.onnx"))

    with subprocess.Popen(command, env=variables) as process:
        eventually(drafts)
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(number)
    eventually(lambda: not is_alive(child))
    if number == signal.SIGKILL:
        exporter.write_text(start)
        subprocess.run(command, env=variables, check=True)
    assert not drafts()


@pytest.mark.parametrize(
    ("name", "relation", "borrows"),
    [
        ("port/tiny-ONNX", "", True),
        ("port/tiny-legal", "", False),
        ("port/small", "base_model_relation: quantized\n", True),
        ("other/tiny", "base_model_relation: finetune\n", False),
    ],
)
def test_only_a_conversion_borrows_its_base_s_pooling(
    converted, tmp_path, name, relation, borrows
):
    folder = hub.save(snapshot(tmp_path / "hub", name), hub.encoder(), config={})
    (folder / "README.md").write_text(f"---\nbase_model: lab/tiny\n{relation}---\n")
    code, files = pull(tmp_path, name=name)
    assert code == 0 and ("modules.json" in files) == borrows


def test_the_files_beside_the_graph_win(converted, tmp_path):
    (converted / "labels.txt").write_text("of the root")
    hub.write(converted, tokenizer_config={"model_max_length": 9})
    hub.save(converted / "cpu/int4", hub.classifier(), config={"id2label": {0: "own"}})
    (converted / "cpu/int4/tokenizer.json").write_text("its own")
    code, files = pull(tmp_path, "--file", "cpu/int4/model.onnx")
    assert code == 0 and "tokenizer_config.json" in files and "labels.txt" not in files
    assert "own" in (tmp_path / "out/m/config.json").read_text()
    assert (tmp_path / "out/m/tokenizer.json").read_text() == "its own"


@pytest.fixture
def hub_server(converted, monkeypatch):
    """A hub that has what the cache has. It answers with `statuses[owner]`, if set."""
    statuses = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status = statuses.get("lab" if "/lab/" in self.path else "port", 200)
            names = [
                str(p.relative_to(converted))
                for p in converted.rglob("*")
                if p.is_file()
            ]
            siblings = [{"rfilename": name} for name in names]
            reply = {"id": "port/tiny", "sha": converted.name, "siblings": siblings}
            if "/tree/" in self.path:
                reply = [
                    {"type": "file", "path": name, "size": 1, "oid": "a"}
                    for name in names
                ]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield statuses
        server.shutdown()


def pull_online(tmp_path, name="port/tiny"):
    command = [COMMAND, "pull", name, "--output", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_a_conversion_whose_original_is_gated_is_pulled(hub_server, tmp_path):
    hub_server["lab"] = 403
    code, errors = pull_online(tmp_path)
    assert code == 0 and "lab/tiny, is gated" in errors, errors


@pytest.mark.parametrize("is_listening", [True, False])
def test_the_cache_serves_while_the_hub_is_down(
    hub_server, tmp_path, monkeypatch, is_listening
):
    hub_server.update(port=503, lab=503)
    if not is_listening:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
    code, errors = pull_online(tmp_path, "port/other")
    assert code == 1 and "it is not in the cache, and http://127.0.0.1" in errors
    assert pull_online(tmp_path)[0] == 0 and (tmp_path / "out/modules.json").exists()


def test_a_download_s_progress_counts_whole_and_partial_files(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    blobs = tmp_path / "models--port--tiny/blobs"
    blobs.mkdir(parents=True)
    for name, megabytes in {"aa": 1, "bb.123.incomplete": 2, "other": 9}.items():
        (blobs / name).write_bytes(bytes(megabytes * 10**6))
    lfs = {"size": 6 * 10**6, "oid": "bb", "pointerSize": 134}
    files = [
        RepoFile(path="whole", size=10**6, oid="aa"),
        RepoFile(path="partial", size=6 * 10**6, oid="pointer", lfs=lfs),
        RepoFile(path="waiting", size=5 * 10**6, oid="cc"),
    ]
    assert download_status("port/tiny", files) == (0.25, "3 MB of 12 MB")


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
    assert choose_graphs(["model_int8.onnx", "onnx/model.onnx"], []) == [
        "onnx/model.onnx"
    ]
    assert choose_graphs(["model.onnx", "v2/model.onnx"], []) == ["model.onnx"]
    for unclear in (
        ["a.onnx", "b.onnx"],
        ["cpu/model.onnx", "gpu/model.onnx"],
        ["vocoder.onnx", "onnx/speaker.onnx"],
        ["vocoder.onnx", "fp32/model.onnx"],
    ):
        with pytest.raises(LoadError, match="pick one with --file"):
            choose_graphs(unclear, [])


_WORDS = ["config", ".json", "/", "1_Pooling", "..", ".py", "model-settings", "*"]


@given(st.lists(st.lists(st.sampled_from(_WORDS), max_size=5).map("".join)))
def test_no_companion_is_code_or_our_settings(names):
    for name in companions(names).values():
        assert Path(name).name == "config.json" and len(Path(name).parts) <= 2


def test_serve_takes_names_folders_and_files_and_prints_requests(converted, tmp_path):
    graphs.save(tmp_path / "adder/3", graphs.adder(1))
    file = graphs.save(tmp_path, graphs.adder(2), "lone.onnx")
    ports = free_ports(3)
    command = [COMMAND, "serve", "port/tiny", tmp_path / "adder", file]
    command += ["--file", "model_quantized.onnx"]
    for option, port in zip(("", "grpc-", "metrics-"), ports, strict=True):
        command += [f"--{option}port", str(port)]
    unset = dict.fromkeys(["host", "http_port", "grpc_port", "metrics_port", "debug"])
    unset |= dict.fromkeys(["parallel_workers", "model_repository_implementation"])
    with Server(None, command=command, ports=ports, **unset) as server:
        server.wait("/v2/health/live")
        request = {"model": "port/tiny", "input": "a"}
        eventually(lambda: server.get("/v2/models/tiny/config").status_code != 404)
        assert server.post("/v1/embeddings", json=request).status_code in (200, 503)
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


@pytest.mark.parametrize(
    ("file", "cause"),
    [("model.safetensors", "no ONNX file"), ("notes.txt", "holds no model")],
)
def test_serve_exits_if_it_has_nothing_to_serve(tmp_path, file, cause):
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / file).touch()
    with Server(None, command=[COMMAND, "serve", tmp_path / "m"]) as server:
        assert server.process.wait(60) == 1
        assert cause in server.log.splitlines()[-1] and "Traceback" not in server.log
