import os
from pathlib import Path

import grpc
import ngh2
import numpy as np
import pytest
import requests
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support import graphs, probe, stalls
from tests.support.http2 import Http2Client
from tests.support.server import MLSERVER, REPOSITORY, Server, eventually, is_alive
from tests.support.traffic import amount


@pytest.mark.parametrize(
    ("repository", "workers"), [(REPOSITORY, 0), (None, 0), (None, 1)]
)
def test_a_model_that_cannot_load_ends_the_server(tmp_path, repository, workers):
    graphs.save_settings(tmp_path / "m")
    (tmp_path / "m/model.onnx").write_bytes(b"junk")
    settings = {
        "model_repository_implementation": repository,
        "parallel_workers": workers,
    }
    with Server(tmp_path, **settings) as server:
        assert server.process.wait(90) == 1
        last = server.log.splitlines()[-1]
        assert last.startswith("error: cannot load model 'm': ")
        assert "model.onnx is corrupt" in last
        assert "Traceback" not in server.log


def test_on_one_core_a_failed_run_does_not_repeat_the_last_output(tmp_path):
    for name, extra in [
        ("plain", {}),
        ("wide", {"threads": 2, "optimize_for": "latency"}),
    ]:
        graphs.save(tmp_path / name, graphs.binary("Add"))
        graphs.save_settings(tmp_path / name, extra)
    core = str(min(os.sched_getaffinity(0)))
    command = ["taskset", "--cpu-list", core, MLSERVER, "start", tmp_path]
    with Server(tmp_path, command=command) as server:
        server.wait()
        for name in ("plain", "wide"):
            path, good = f"/v2/models/{name}/generate", {"a": [1, 2, 3], "b": [1, 1, 1]}
            assert server.post(path, json=good).json()["y"] == [2, 3, 4]
            assert server.post(path, json=good | {"b": [1, 1]}).status_code == 400
            assert "OpenVINOExecutionProvider" in server.get(f"/v2/models/{name}").text


def test_an_older_good_version_serves_in_place_of_a_bad_one(tmp_path):
    graphs.save(tmp_path / "m/1", graphs.adder(1))
    graphs.save(tmp_path / "m/2", graphs.adder(2)).write_bytes(b"junk")
    graphs.save_settings(tmp_path / "m", {"versions": {"latest": 1}})
    with Server(tmp_path) as server:
        assert amount(server.wait()) == 1


@pytest.mark.parametrize(("repository", "workers"), [(REPOSITORY, 0), (None, 1)])
def test_sigterm_finishes_the_requests_in_flight(tmp_path, mode, repository, workers):
    probe.save(tmp_path / "probe", threads=2)
    settings = {
        "model_repository_implementation": repository,
        "parallel_workers": workers,
    }
    with Server(tmp_path, openvino_server=mode, **settings) as server:
        with (
            server.wait().channel() as channel,
            Http2Client(server.grpc_port) as idle,
            probe.held(server) as rest,
            probe.held(server, probe.over_grpc) as over_grpc,
        ):
            watch = HealthStub(channel).Watch(HealthCheckRequest())
            assert next(watch).status == HealthCheckResponse.SERVING
            idle.ping()
            server.process.terminate()
            idle.read_until(lambda: idle.events(ngh2.GoAwayReceived))
            assert idle.events(ngh2.GoAwayReceived)[0].error_code == 0
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            eventually(
                lambda: server.get("/v2/health/ready").json() == {"ready": False}
            )
            assert server.get("/v2/health/live").ok
            assert probe.over_rest(server).status_code == 503
        assert rest.result().json()["text_output"] == "4!"
        assert over_grpc.result() == {"text_output": b"4!"}
        assert server.process.wait(60) == 0
        assert not list(server.scratch.glob("mlserver-onnx-openvino-*"))


def test_a_killed_worker_fails_only_its_own_requests(tmp_path):
    probe.save(tmp_path / "probe")
    with Server(tmp_path, parallel_workers=2) as server:
        server.wait()
        with (
            probe.held(server) as rest,
            probe.held(server, probe.over_grpc) as over_grpc,
        ):
            server.workers()[0].kill()
            eventually(lambda: rest.done() or over_grpc.done())
        failed = [
            rest.result().status_code == 503,
            isinstance(over_grpc.exception(), grpc.RpcError),
        ]
        assert sum(failed) == 1
        assert probe.over_rest(server).ok

        eventually(lambda: "'probe' is back" in server.log)
        (tmp_path / "probe/model.onnx").write_bytes(b"corrupt")
        for worker in server.workers():
            worker.kill()
        eventually(lambda: server.get("/v2/models/probe/ready").status_code == 503)
        eventually(lambda: server.log.count("'probe' is back") == 3)
        assert probe.over_rest(server).ok
        assert len(server.workers()) == 2


def test_children_and_their_folders_end_with_a_killed_server(tmp_path):
    graphs.save(tmp_path / "m", graphs.adder(1))
    graphs.save(tmp_path / "loop", graphs.counter())
    with Server(tmp_path, parallel_workers=2) as server:
        with pytest.raises(requests.Timeout):
            path, endless = "/v2/models/loop/generate", {"count": 10**10}
            server.wait().post(path, json=endless, timeout=0.2)
        children = server.children()
        assert len(server.workers()) == len(server.model_processes()) == 2
        server.process.kill()
        eventually(lambda: not any(map(is_alive, children)))
        assert not list(server.scratch.glob("mlserver-onnx-openvino-*"))


def test_sigterm_ends_the_server_on_time_whatever_is_stuck(tmp_path):
    graphs.save(tmp_path / "loop", graphs.counter())
    graphs.save_settings(tmp_path / "loop", {"isolation": "none"})
    probe.save(tmp_path / "probe")
    with (
        Server(tmp_path, openvino_drain_seconds=1) as server,
        probe.held(server.wait()),
    ):
        request = stalls.http_request("loop", count=np.array(10**10))
        with stalls.send_part(server, request), stalls.send_part(server, request[:-1]):
            eventually(lambda: server.metric("openvino_requests_in_flight") == 2)
            server.process.terminate()
            assert server.process.wait(20) == 0
        assert not list(server.scratch.glob("mlserver-onnx-openvino-*"))


ONLY_ONCE = """
import pathlib
from mlserver_onnx_openvino import Pipeline

class Once(Pipeline):
    def load(self):
        pathlib.Path("loaded").touch(exist_ok=False)
"""


def test_a_version_that_fails_in_one_worker_stays_in_none(tmp_path):
    graphs.save(tmp_path / "m/1", graphs.adder(1))
    with Server(tmp_path, parallel_workers=2) as server:
        server.wait()
        graphs.save(tmp_path / ".next", graphs.adder(2))
        graphs.save_settings(tmp_path / ".next", {"pipeline": {"type": "once.Once"}})
        (tmp_path / ".next/once.py").write_text(ONLY_ONCE)
        (tmp_path / ".next").rename(tmp_path / "m/2")
        eventually(lambda: "FileExistsError" in server.log)
        assert amount(server) == 1

        def workspaces(worker):
            paths = {Path(file.path).parent for file in worker.open_files()}
            return [p for p in paths if p.name.startswith("mlserver-onnx-openvino-")]

        eventually(lambda: [len(workspaces(w)) for w in server.workers()] == [1, 1])
