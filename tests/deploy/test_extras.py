"""What each extra serves, in fresh interpreters that lack all other libraries."""

import importlib.metadata
import io
import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from tests.support import generators, graphs, hub, v2, whisper
from tests.support.graphs import chain, floats, node
from tests.support.schemas import with_schema
from tests.support.server import MLSERVER, PROJECT, Server

PACKAGE = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
# Python runs this first in each process. A module that is None cannot be imported.
HIDE = "import sys\nsys.modules.update(dict.fromkeys({}))\n"


def installed_with(extra):
    """The distributions that pip would install."""
    wanted = PACKAGE["dependencies"] + PACKAGE["optional-dependencies"].get(extra, [])
    pending = [(Requirement(line), "") for line in wanted]
    found = set()
    while pending:
        requirement, parent_extra = pending.pop()
        if requirement.marker and not requirement.marker.evaluate(
            {"extra": parent_extra}
        ):
            continue
        name = canonicalize_name(requirement.name)
        for own in ["", *requirement.extras]:
            if (name, own) not in found:
                found.add((name, own))
                lines = importlib.metadata.requires(name) or []
                pending += [(Requirement(line), own) for line in lines]
    return {name for name, _ in found} | {PACKAGE["name"], "setuptools"}


def environment_with(extra, folder):
    installed = installed_with(extra)
    hidden = [
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if module.isidentifier()
        and installed.isdisjoint(map(canonicalize_name, owners))
    ]
    assert "pytest" in hidden and ("tokenizers" in hidden) == (extra in ("", "image"))
    (folder / "sitecustomize.py").write_text(HIDE.format(hidden))
    return {
        "PYTHONPATH": os.pathsep.join(
            [str(folder), *os.environ.get("PYTHONPATH", "").split()]
        )
    }


def ask_for_a_label(server):
    Image.new("RGB", (4, 4), "lime").save(file := io.BytesIO(), "PNG")
    return server.post("/v2/models/m/generate", data=file.getvalue()).json()["label"][0]


def save_classifier(folder):
    mean = [node("GlobalAveragePool", "x", "mean"), node("Flatten", "mean", "y")]
    graphs.save(folder, chain(mean, ["n", 3, 4, 4]))
    graphs.save_settings(folder, {"pipeline": {"type": "image_classification"}})


def ask_for_json(server):
    body = {"messages": [{"role": "user", "content": "a"}]} | with_schema({"const": 7})
    reply = server.post("/v1/chat/completions", json=body).json()
    return reply["choices"][0]["message"]["content"]


def ask_for_a_transcript(server):
    file = whisper.encoded(whisper.syllables(whisper.LOW), "mp3", "libmp3lame", 44100)
    return server.post("/v1/audio/transcriptions", files={"file": file}).json()["text"]


@pytest.mark.parametrize(
    ("extra", "save", "ask", "expected"),
    [
        ("image", save_classifier, ask_for_a_label, "1"),
        ("text", generators.save_decoder_only, ask_for_json, "7"),
        ("audio", whisper.save, ask_for_a_transcript, "aé"),
    ],
)
def test_each_extra_serves_its_models_alone(tmp_path, extra, save, ask, expected):
    save(tmp_path / "models/m")
    variables = environment_with(extra, tmp_path)
    imports = "import mlserver_onnx_openvino.cli.pull.download"
    subprocess.run(
        [sys.executable, "-c", imports], env=os.environ | variables, check=True
    )
    with Server(tmp_path / "models", env=variables, openvino_cache_dir="") as server:
        assert ask(server.wait()) == expected


def test_without_an_extra_graphs_serve_and_tasks_name_theirs(tmp_path):
    graphs.save(tmp_path / "models/m", graphs.adder(1))
    hub.save(tmp_path / "models/words", hub.encoder(own_vector=True), config={})
    variables = environment_with("", tmp_path)
    with Server(tmp_path / "models", env=variables, openvino_cache_dir="") as server:
        reply = server.wait().post(
            "/v2/models/m/infer", json=v2.zipped(x=floats(1)[None])
        )
        assert v2.read(reply)["y"].tolist() == [[2]]
        reply = server.post("/v1/embeddings", json={"model": "words", "input": "a"})
        assert "pip install '.[text]'" in reply.text
    command = [f"{MLSERVER}-onnx-openvino", "pull", "a/b", "--output", tmp_path / "out"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True)
    assert b"pip install '.[text]'" in done.stderr


def test_an_overwritten_runtime_is_named_with_its_repair(
    tmp_path, monkeypatch, open_model
):
    record = tmp_path / "onnxruntime-1.32.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime\nVersion: 1.32.0\n")
    (record / "RECORD").write_text("onnxruntime/__init__.py,,\n")
    (record / "top_level.txt").write_text("onnxruntime\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"]
    )
    reason = open_model(graphs.adder(1)).placement.fallback_reason
    assert "onnxruntime has overwritten the files of onnxruntime-openvino" in reason
    assert "`pip uninstall -y onnxruntime onnxruntime-openvino`" in reason
    assert "`pip install onnxruntime-openvino==1.24." in reason


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_before_onnx_runtime_is_imported(given, expected):
    variables = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    variables |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    script = (
        "import os, sys, mlserver_onnx_openvino;"
        "assert 'onnxruntime' not in sys.modules;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], end='')"
    )
    assert (
        subprocess.check_output(
            [sys.executable, "-c", script], env=variables, text=True
        )
        == expected
    )
