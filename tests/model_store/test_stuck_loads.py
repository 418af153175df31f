"""A load that never ends holds up no other, and can be cancelled."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlserver_onnx_openvino.core import progress
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.loading import loader as loading
from mlserver_onnx_openvino.loading import verified
from tests.support import graphs, probe
from tests.support.server import Server, eventually
from tests.support.traffic import amount

# Its verification does not end, as the first generated request does not.
STUCK = graphs.counter(count=10**10)


def states(server):
    items = server.post("/v2/repository/index").json()
    return {(item["name"], item.get("version")): item["state"] for item in items}


def test_other_rollouts_go_on_and_sigterm_does_not_wait(tmp_path):
    graphs.save(tmp_path / "m/1", graphs.adder(1))
    with (
        Server(tmp_path, openvino_model_control=True) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.wait()
        graphs.save(tmp_path / "m/2", STUCK)
        eventually(lambda: states(server).get(("m", "2")) == "LOADING")
        graphs.save(tmp_path / "m/3", graphs.adder(3))
        eventually(lambda: amount(server) == 3)
        shutil.rmtree(tmp_path / "m/2")
        eventually(lambda: not server.children("loading.inspection"))

        probe.save(tmp_path / ".importing")
        source = "import pathlib, time\npathlib.Path('stuck').touch()\ntime.sleep(1e6)"
        (tmp_path / ".importing/pipeline.py").write_text(source)
        (tmp_path / ".importing").rename(tmp_path / "importing")
        eventually((server.scratch / "stuck").exists)
        probe.save(tmp_path / "probe")

        graphs.save(tmp_path / "asked", STUCK)
        load = pool.submit(server.post, "/v2/repository/models/asked/load")
        eventually(lambda: states(server).get(("asked", None)) == "LOADING")
        assert server.post("/v2/repository/models/asked/unload").ok
        assert "the load was cancelled" in load.result().text

        assert server.post("/v2/repository/models/m/unload").ok
        assert states(server)["m", "1"] == states(server)["m", "3"] == "UNAVAILABLE"
        eventually(lambda: probe.over_rest(server).ok)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log
        assert not list(server.scratch.glob("mlserver-onnx-openvino-*"))


def test_sigterm_ends_a_start_that_is_stuck_without_our_repository(tmp_path):
    graphs.save(tmp_path / "m", STUCK)
    graphs.save_settings(tmp_path / "m")
    settings = {"model_repository_implementation": None, "parallel_workers": 1}
    with Server(tmp_path, **settings) as server:
        (verifier,) = eventually(lambda: server.children("loading.inspection"))
        server.wait("/v2/health/live").process.terminate()
        assert server.process.wait(20) == 0
        assert not verifier.is_running()


async def test_a_long_load_logs_its_progress_and_ends(
    load_here, tmp_path, monkeypatch, caplog
):
    release = threading.Event()
    monkeypatch.setattr(verified, "verify", lambda *_: release.wait() and 1 / 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(loading, "_MAX_LOAD_SECONDS", 0.2)
    with caplog.at_level("INFO"), pytest.raises(LoadError, match="still verifying it"):
        await load_here(graphs.adder(1))
    release.set()
    assert "verifying model 'm': 0 s" in caplog.text
