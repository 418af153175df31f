import os

import ngh2
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support import graphs, probe, stalls
from tests.support.http2 import Http2Client
from tests.support.server import MLSERVER, REPOSITORY, Server, eventually
from tests.support.traffic import amount


@pytest.mark.parametrize(("repository", "workers"), [(REPOSITORY, 0), (None, 1)])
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


@pytest.fixture(scope="module")
def on_one_core(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("one core")
    for name, extra in [
        ("plain", {}),
        ("wide", {"threads": 2, "optimize_for": "latency"}),
    ]:
        graphs.save(tmp_path / name, graphs.binary("Add"))
        graphs.save_settings(tmp_path / name, extra)
    graphs.save(tmp_path / "m/1", graphs.adder(1))
    graphs.save(tmp_path / "m/2", graphs.adder(2)).write_bytes(b"junk")
    graphs.save_settings(tmp_path / "m", {"versions": {"latest": 1}})
    core = str(min(os.sched_getaffinity(0)))
    command = ["taskset", "--cpu-list", core, MLSERVER, "start", tmp_path]
    with Server(tmp_path, command=command) as server:
        yield server.wait()


@pytest.mark.parametrize("name", ["plain", "wide"])
def test_on_one_core_a_failed_run_does_not_repeat_the_last_output(on_one_core, name):
    path, good = f"/v2/models/{name}/generate", {"a": [1, 2, 3], "b": [1, 1, 1]}
    assert on_one_core.post(path, json=good).json()["y"] == [2, 3, 4]
    assert on_one_core.post(path, json=good | {"b": [1, 1]}).status_code == 400
    assert "OpenVINOExecutionProvider" in on_one_core.get(f"/v2/models/{name}").text


def test_an_older_good_version_serves_in_place_of_a_bad_one(on_one_core):
    assert amount(on_one_core) == 1


@pytest.mark.parametrize(
    ("mode", "repository", "workers"), [("fast", REPOSITORY, 0), ("stock", None, 2)]
)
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
