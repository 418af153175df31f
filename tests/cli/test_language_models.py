"""From safetensors to a server or a folder, and what is then kept on disk."""

import json
import os
import resource
import shlex
import signal
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.cli.measure.timing import Speed, Stopwatch
from mlserver_onnx_openvino.cli.pull.kept import assets_root
from mlserver_onnx_openvino.core import child
from mlserver_onnx_openvino.loading import memory
from mlserver_onnx_openvino.loading.cache import VerificationCache
from mlserver_onnx_openvino.native.library import instruction_sets
from tests.conftest import in_this_process
from tests.support import checkpoints, hub, llamas
from tests.support.footprint import COMMAND
from tests.support.hub import snapshot
from tests.support.server import Server, eventually


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """The snapshot of lab/chat, in a hub cache of the test's own."""
    own = {"HF_HUB_CACHE": tmp_path / "hub", "HF_ASSETS_CACHE": tmp_path / "assets"}
    for key, value in (own | {"HF_HUB_OFFLINE": 1}).items():
        monkeypatch.setenv(key, str(value))
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setattr(
        VerificationCache,
        "configured",
        lambda **how: VerificationCache(tmp_path / "verified", 1 << 30, **how),
    )
    return checkpoints.save(snapshot(tmp_path / "hub", "lab/chat"), shards=2)


def operators(folder):
    return {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}


def conversions():
    return sorted(path.name.split(".")[1] for path in assets_root().glob("*/[!.]*/"))


def test_a_name_is_converted_once_for_each_size_of_weights(checkpoint, tmp_path):
    assert main(["pull", "lab/chat", "--output", str(tmp_path / "f32")]) == 0
    assert "GroupQueryAttention" in operators(tmp_path / "f32")
    assert not list((tmp_path / "f32").glob("*.safetensors*"))
    in_8_bits = ["pull", "lab/chat", "--weights", "int8", "--output"]
    assert main([*in_8_bits, str(tmp_path / "a")]) == 0
    (checkpoint / "model-0.safetensors").write_text("no longer needed")
    assert main([*in_8_bits, str(tmp_path / "b")]) == 0
    assert "MatMulIntegerToFloat" in operators(tmp_path / "b")
    assert conversions() == ["f32", "int8"]


def test_a_folder_is_converted_again_when_its_weights_change(checkpoint, tmp_path):
    folder = checkpoints.save(tmp_path / "tuned")
    file = folder / "model.safetensors"
    dates = file.stat().st_atime_ns, file.stat().st_mtime_ns
    assert main(["pull", str(folder), "--output", str(tmp_path / "a")]) == 0
    checkpoints.save(
        folder, tensors={n: -t for n, t in checkpoints.tensors_of().items()}
    )
    os.utime(file, ns=dates)
    assert main(["pull", str(folder), "--output", str(tmp_path / "b")]) == 0
    first, second = (
        (tmp_path / name / "model.onnx_data").read_bytes() for name in "ab"
    )
    assert first != second and conversions() == ["f32"]


def test_an_onnx_model_gets_fewer_bits_too(checkpoint, tmp_path, capsys):
    llamas.save(snapshot(tmp_path / "hub", "port/chat"))
    hub.save(
        snapshot(tmp_path / "hub", "port/bert"),
        hub.encoder(),
        config={"architectures": ["BertModel"]},
    )
    options = ["--weights", "int4", "--output", str(tmp_path / "out")]
    assert main(["pull", "port/bert", *options]) == 1
    assert "for models that generate text" in capsys.readouterr().err
    assert main(["pull", "port/chat", *options]) == 0
    assert "MatMulNBits" in operators(tmp_path / "out")


def test_an_unknown_key_sends_the_model_to_optimum(checkpoint, tmp_path, capsys):
    hub.write(checkpoint, config=checkpoints.config_of(logits_scaling=8))
    assert main(["pull", "lab/chat", "--output", str(tmp_path / "out")]) == 1
    error = capsys.readouterr().err
    assert "unknown key 'logits_scaling'" in error and "[export]" in error


def test_a_model_that_cannot_fit_is_refused_before_its_download(
    checkpoint, monkeypatch, capsys
):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"vocab_size": 128256, "num_attention_heads": 32, "head_dim": 128}
    hub.write(checkpoint, config=checkpoints.config_of(**sizes, num_key_value_heads=8))
    monkeypatch.setattr(memory, "free_memory", lambda: 16e9)
    monkeypatch.setattr(memory, "is_in_memory", lambda _: False)
    assert main(["serve", "lab/chat"]) == 1
    assert (
        "it needs 32.4 GB of memory, and 16.0 GB is free. "
        "`--weights int8` would need 8.4 GB"
    ) in capsys.readouterr().err
    assert not conversions()


# This runs the command, but kills its process after the first weights were written.
_STOPPING = """
import os, signal, sys
from mlserver_onnx_openvino.cli import main
from mlserver_onnx_openvino.graph.external_data import WeightsFile
append = WeightsFile.append
def append_and_stop(*arguments):
    append(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
WeightsFile.append = append_and_stop
main(sys.argv[1:])
"""


def test_a_conversion_that_is_killed_or_runs_out_of_space_leaves_nothing_to_serve(
    checkpoint, tmp_path
):
    arguments = ["pull", "lab/chat", "--output", str(tmp_path / "out")]
    killed = subprocess.run([sys.executable, "-c", _STOPPING, *arguments])
    assert killed.returncode == -signal.SIGKILL and not conversions()
    assert list(assets_root().rglob("*.onnx_data"))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    full = subprocess.run(
        [COMMAND, *arguments], preexec_fn=limit_files, capture_output=True, text=True
    )
    assert full.returncode == 1 and "File too large" in full.stderr
    assert (
        not list(assets_root().rglob("*.onnx_data")) and not (tmp_path / "out").exists()
    )
    assert main(arguments) == 0 and conversions() == ["f32"]


def test_check_and_optimize_take_a_name_and_list_and_rm_find_what_they_kept(
    checkpoint, tmp_path, monkeypatch, capsys
):
    async def time(*_):
        return Speed(1, 1, 1)

    def printed(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(Stopwatch, "time", time)
    monkeypatch.setattr(child, "run_child", in_this_process)
    findings = printed("check", "lab/chat", "--weights", "int8")
    assert (findings["file"], findings["task"]) == ("lab/chat", "text_generation")
    output = str(tmp_path / "out")
    report = printed("optimize", "lab/chat", "--weights", "int8", "--output", output)
    assert 0 < report["winner"]["agreement"]["kl_divergence"] < 0.005
    assert report["winner"]["gain"] is None
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())

    items = printed("list")
    assert [(item["model"], item["kind"]) for item in items] == [
        ("lab/chat", "conversion, f32, of aaaaaaa"),
        ("lab/chat", "conversion, int8, of aaaaaaa"),
        ("lab/chat", "verified copy"),
    ]
    assert items[0]["bytes"] > items[1]["bytes"] > 0
    assert main(["rm", "lab/chat", "lab/other"]) == 1 and printed("list") == items
    assert main(["rm", "lab/chat"]) == 0
    capsys.readouterr()
    assert printed("list") == [] and (checkpoint / "model-0.safetensors").exists()


def test_serve_takes_options_in_place_of_settings(checkpoint, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("Q:{{ messages[-1].content }} A:")
    # A link to this file would be refused, as it leaves the model's folder.
    (checkpoint / "chat_template.jinja").write_text("{{ messages }}")
    command = [COMMAND, "serve", "lab/chat", "--served-model-name", "my/bot", "gpt-4o"]
    command += [
        "--max-model-len",
        "1k",
        "--chat-template",
        template,
        "--api-key",
        "K3y",
    ]
    command += ["--set", "max_batch_size=5", "--set", "isolation=none"]
    with Server(None, command=command) as server:
        eventually(lambda: "bot serves text_generation" in server.wait().log)
        assert f"{server.url}/v1\n" in server.log and "K3y" not in server.log
        assert "in batches of up to 5, in the server's process" in server.log
        (line,) = (
            line for line in server.log.splitlines() if line.startswith("  curl")
        )
        _, url, _, body, *_ = shlex.split(line)
        assert url == f"{server.url}/v1/chat/completions"
        assert server.http.post(url, data=body).status_code == 401
        server.http.headers["Authorization"] = "Bearer K3y"
        assert server.http.post(url, data=body).ok

        def chat(model, text):
            messages = [{"role": "user", "content": text}]
            request = {"model": model, "messages": messages, "max_tokens": 1}
            return server.http.post(url, json=request | {"logprobs": True})

        for model in ("bot", "my/bot", "gpt-4o"):
            reply = chat(model, "hi").json()
            assert reply["usage"]["prompt_tokens"] == len("Q:hi A:")
        logits = checkpoints.logits(checkpoints.LLAMA, b"Q:hi A:")[-1]
        (token,) = reply["choices"][0]["logprobs"]["content"]
        assert token["logprob"] == pytest.approx(
            logits.max() - np.log(np.exp(logits).sum()), abs=1e-4
        )
        refusal = chat("bot", "a" * 1000)
        assert refusal.status_code == 400 and "1000" in refusal.text


def test_options_reach_a_folder_that_is_served_where_it_lies(tmp_path):
    config = {"architectures": ["BertModel"], "max_position_embeddings": 8}
    folder = hub.save(tmp_path / "m/1", hub.encoder(), config=config).parent
    command = [COMMAND, "serve", folder, "--truncate", "--set", "pipeline.pooling=max"]
    with Server(None, command=[*command, "--served-model-name", "words"]) as server:
        request = {"model": "words", "input": "a " * 50 + "b"}
        reply = server.wait().post("/v1/embeddings", json=request).json()
    vector = reply["data"][0]["embedding"]
    assert vector[hub.WORDS.index("a")] > 0 == vector[hub.WORDS.index("b")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "thread=2"], "Did you mean 'threads'"),
        (["--set", "threads=many"], "threads: expected a valid integer"),
        (["--set", "pooling=mean"], "set pipeline.pooling"),
        (["--set", "http_port=x"], "http_port"),
        (["--set", "drain_seconds=-1"], "DRAIN_SECONDS"),
        (["--api-key", " "], "it is blank"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
        (["lab/other", "--served-model-name", "m"], "exactly one target"),
    ],
)
def test_a_wrong_option_is_refused_before_any_conversion(
    checkpoint, monkeypatch, capsys, options, cause
):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert main(["serve", "lab/chat", *options]) == 1
    assert cause in capsys.readouterr().err and not conversions()


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.split()[1] == version("mlserver-onnx-openvino")


def test_a_draft_model_is_converted_and_guesses_in_the_model_s_process(checkpoint):
    command = [COMMAND, "serve", "lab/chat", "--weights", "int8"]
    command += ["--draft-model", "lab/chat", "--set", "isolation=process"]
    with Server(None, command=command) as server:
        metadata = server.wait().get("/v2/models/chat").json()["parameters"]
        assert metadata["native_operators"] == instruction_sets()[0]
        request = {"model": "chat", "prompt": "abc", "max_tokens": 40, "logprobs": 2}
        assert server.post("/v1/completions", json=request | {"temperature": 0}).ok
        names = {sample.name for sample in server.metrics()}
        assert {f"openvino_{n}_tokens_total" for n in ("drafted", "accepted")} <= names
        assert "has a draft model" in server.log and "dropped" not in server.log
