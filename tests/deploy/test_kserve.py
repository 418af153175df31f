"""The command and environment of our runtime manifest, as KServe would start them."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support import checkpoints, graphs
from tests.support.hub import snapshot
from tests.support.server import MLSERVER, PROJECT, Server
from tests.support.traffic import amount

RUNTIME = yaml.safe_load((PROJECT / "deploy/kserve/runtime.yaml").read_text())
(CONTAINER,) = RUNTIME["spec"]["containers"]
VARIABLES = {entry["name"]: entry["value"] for entry in CONTAINER["env"]}


def another_user():
    """The UID of KServe's modelcars, if we may become it and still run this Python."""
    user = {"user": 1010, "group": 1010, "extra_groups": []}
    try:
        subprocess.run(
            [sys.executable, "-c", "import mlserver_onnx_openvino"], check=True, **user
        )
    except (OSError, subprocess.CalledProcessError):
        return {}
    return user


@pytest.fixture
def mount():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    shutil.rmtree(folder)


def start(mount):
    """KServe fills in the service's name, and adds no variable that MLServer reads."""
    variables = {
        name: value.replace("{{.Name}}", "service").replace("/mnt", str(mount))
        for name, value in VARIABLES.items()
    }
    variables["MLSERVER_OPENVINO_DRAIN_DELAY_SECONDS"] = "0"
    assert CONTAINER["command"][0] == "mlserver"
    (mount / "cwd").mkdir(0o555)
    # Only the host and the ports are the test's own.
    unset = dict.fromkeys(
        ["parallel_workers", "debug", "model_repository_implementation"]
    )
    return Server(
        None,
        command=[MLSERVER, *CONTAINER["command"][1:]],
        env=variables,
        popen={"cwd": mount / "cwd", **another_user()},
        **unset,
    )


@pytest.mark.parametrize(
    "path", ["net.onnx", "onnx/model.onnx", "3/model.onnx", "onnx/iris/3/model.onnx"]
)
def test_each_layout_serves_under_the_service_s_name(mount, path):
    graphs.save(mount / "models", graphs.adder(3), path)
    (mount / "models/settings.json").write_text('{"http_port": 1}')
    subprocess.run(["chmod", "-R", "a+rX,a-w", mount / "models"], check=True)
    with start(mount) as server:
        server.wait(CONTAINER["startupProbe"]["httpGet"]["path"])
        assert amount(server, "service") == 3


def test_a_modelcar_s_link_may_appear_late(mount):
    graphs.save(mount / "car", graphs.adder(3))
    with start(mount) as server:
        server.wait(CONTAINER["livenessProbe"]["httpGet"]["path"])
        assert (
            server.get(CONTAINER["readinessProbe"]["httpGet"]["path"]).status_code
            == 503
        )
        os.symlink(mount / "car", mount / "models")
        assert amount(server.wait(), "service") == 3


def test_probes_and_scraping_use_the_ports_that_the_server_opens():
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert (
            str(CONTAINER[probe]["httpGet"]["port"]) == VARIABLES["MLSERVER_HTTP_PORT"]
        )
    for key in ("prometheus.io/port", "prometheus.kserve.io/port"):
        assert RUNTIME["spec"]["annotations"][key] == VARIABLES["MLSERVER_METRICS_PORT"]


def test_the_drain_ends_before_kubernetes_kills_the_pod():
    delay, drain = (
        float(VARIABLES[f"MLSERVER_OPENVINO_DRAIN_{name}"])
        for name in ("DELAY_SECONDS", "SECONDS")
    )
    assert 0 < delay <= drain / 2 and drain + 1 < 30


def test_the_language_model_s_command_serves_under_the_service_s_name(tmp_path):
    manifest = (PROJECT / "deploy/kserve/language-model.yaml").read_text()
    *_, service = yaml.safe_load_all(manifest)
    container = service["spec"]["predictor"]["model"]
    program, *arguments = container["command"]
    hub_cache = tmp_path / ".cache/huggingface/hub"
    checkpoints.save(snapshot(hub_cache, arguments[1]))
    variables = VARIABLES | {
        entry["name"]: entry["value"] for entry in container["env"]
    }
    variables = {
        name: value.replace("{{.Name}}", "service").replace(
            "/var/cache/models", str(tmp_path)
        )
        for name, value in variables.items()
    }
    variables |= {"MLSERVER_OPENVINO_DRAIN_DELAY_SECONDS": "0", "HF_HUB_OFFLINE": "1"}
    variables["HF_HOME"] = str(hub_cache.parent)
    command = [Path(MLSERVER).with_name(program), *arguments, "--host=127.0.0.1"]
    with Server(None, command=command, env=variables) as server:
        server.wait(container["startupProbe"]["httpGet"]["path"])
        chat = {"model": "service", "messages": [{"role": "user", "content": "Hi"}]}
        reply = server.post("/v1/chat/completions", json=chat | {"max_tokens": 2})
        assert reply.json()["usage"]["completion_tokens"] == 2
