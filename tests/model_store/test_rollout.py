import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.support import graphs, probe, v2
from tests.support.server import Server, eventually
from tests.support.traffic import amount, traffic


def put(folder, number):
    return graphs.save(folder, graphs.adder(number))


def index(server):
    items = server.post("/v2/repository/index").json()
    return {(item["name"], item.get("version")): item for item in items}


def versions(server):
    return server.get("/v2/models/m").json()["versions"]


def some_polls(server, root):
    """A poll logs each backup that it finds, and acts before the next one scans."""
    for _ in range(3):
        path = put(Path(tempfile.mkdtemp(".bak", dir=root)), 0)
        eventually(lambda path=path: f"{path.parent.name}/model.onnx" in server.log)


def test_versions_come_and_go_without_a_failed_request(tmp_path):
    home = tmp_path / "m"
    put(home / "1", 1)
    (home / "config.pbtxt").write_text(
        "optimization { priority: PRIORITY_MAX } version_policy { all {} }"
    )
    with Server(tmp_path, parallel_workers=None) as server:
        with traffic(server.wait()) as faults:
            put(home / "10", 10)
            eventually(lambda: amount(server) == 10)
            put(home / "9", 9)
            eventually(lambda: versions(server) == ["1", "9", "10"])
            assert (amount(server), amount(server, "m/versions/9")) == (10, 9)

            path = put(home / "10", 10.5)
            eventually(lambda: amount(server) == 10.5)

            path.write_bytes(path.read_bytes()[:30])
            (home / "11").mkdir()
            shutil.copy(path, home / "11")
            eventually(lambda: "corrupt" in index(server)["m", "11"]["reason"])
            eventually(lambda: "corrupt" in index(server)["m", "10"]["reason"])
            some_polls(server, tmp_path)
            assert amount(server) == 10.5
            assert [item["state"] for item in index(server).values()] == [
                *("READY", "READY", "READY", "UNAVAILABLE")
            ]
            assert server.log.count("cannot load model 'm' version 11") == 1

            put(home / "11", 11)
            eventually(lambda: amount(server) == 11)
            shutil.rmtree(home / "11")
            shutil.rmtree(home / "10")
            eventually(lambda: versions(server) == ["1", "9"])
            put(home / "1", 1.5)
            eventually(lambda: amount(server, "m/versions/1") == 1.5)
            assert amount(server) == 9

            graphs.save_settings(home, {"versions": {"latest": 1}})
            eventually(lambda: versions(server) == ["9"])
        assert faults == []
        assert server.log.count("are ignored: optimization") == 1
        assert "Traceback" not in server.log
        eventually(lambda: server.metric("openvino_model_provider") == 1)
        assert server.metric("openvino_reloads_total", outcome="failed") == 2


def test_models_settings_links_and_the_load_routes(tmp_path):
    root = tmp_path / "current"
    put(tmp_path / "a/m/1", 1)
    put(tmp_path / "b/m/2", 2)
    root.symlink_to("a")
    with Server(root, openvino_model_control=True) as server:
        with traffic(server.wait()) as faults:
            (tmp_path / "next").symlink_to("b")
            (tmp_path / "next").replace(root)
            eventually(lambda: versions(server) == ["2"])

            graphs.save_settings(root / "m", {"providers": ["CPUExecutionProvider"]})
            eventually(lambda: "CPUExec" in server.get("/v2/models/m").text)
            (root / "m/model-settings.json").write_text("{\n,")
            eventually(lambda: "model-settings.json, line 2" in server.log)
            raw = server.post("/infer:raw", json=v2.plain(x=np.zeros((1, 1), "f")))
            assert v2.read(raw) == {"y": 2}

            probe.save(root / "models/probe")
            eventually(lambda: probe.over_rest(server).ok)
            source = root / "models/probe/pipeline.py"
            source.write_text(source.read_text().replace("{value:g}", "{value:.1f}"))
            eventually(lambda: probe.over_rest(server).json()["text_output"] == "4.0!")

            assert server.post("/v2/repository/models/probe/unload").ok
            some_polls(server, root)
            assert probe.over_rest(server).status_code == 404
            assert index(server)["probe", None]["state"] == "UNAVAILABLE"
            assert server.post("/v2/repository/models/probe/load").ok
            assert probe.over_rest(server).ok
            assert server.post("/v2/repository/models/nobody/load").status_code == 404

            with probe.held(server) as last:
                shutil.rmtree(root / "models")
                eventually(lambda: server.get("/v2/models/probe").status_code == 404)
            assert last.result().ok
        assert faults == []


def test_memory_levels_off_over_reloads_of_a_large_model(tmp_path):
    graphs.save(tmp_path / "m/1", graphs.heavy(4000))
    graphs.save_settings(
        tmp_path / "m", {"threads": 1, "verify": False, "isolation": "none"}
    )
    with Server(tmp_path, openvino_model_control=True) as server:
        server.wait()
        memory = []
        for _ in range(9):
            assert server.post("/v2/repository/models/m/load").ok
            eventually(lambda: len(list(server.scratch.glob("*-openvino-*"))) == 1)
            memory.append(server.memory())
        assert memory[-1] - memory[3] < 50e6
