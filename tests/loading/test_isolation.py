"""Models in processes of their own, on a real server."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests

from tests.support import graphs, probe, v2
from tests.support.server import Server, eventually
from tests.support.traffic import amount

ENDLESS = 10**10
PICTURE = [[[[3, 3], [3, 3]]]]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("isolated")
    graphs.save(root / "m", graphs.adder(1))
    graphs.save(root / "loop", graphs.counter())
    graphs.save(root / "timed", graphs.counter())
    graphs.save_settings(root / "timed", {"max_run_seconds": 0.5, "threads": 1})
    graphs.save(root / "resize", graphs.enlarger())
    graphs.save_settings(root / "resize", {"max_memory_bytes": 200_000_000})
    probe.save(root / "probe", isolation="process", threads=1)
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root) as server:
        yield server.wait()


def count(server, model, number, **options):
    path = f"/v2/models/{model}/generate"
    return server.post(path, json={"count": number}, **options)


def restarts(server, model):
    return server.metric("openvino_restarts_total", model=model)


def test_only_the_models_that_need_one_get_a_process(server):
    assert len(server.model_processes()) == 4
    lines = {
        line.split("'")[1]: line
        for line in server.log.splitlines()
        if " runs on " in line
    }
    assert lines["m"].endswith("in the server's process")
    assert lines["loop"].endswith("in a process of its own, as its graph has a Loop")


def test_a_run_past_its_time_fails_alone_and_the_model_comes_back(server):
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(count, server, "timed", ENDLESS)
        eventually(lambda: server.metric("openvino_requests_in_flight", model="timed"))
        behind_it = pool.submit(count, server, "timed", 3)
        assert amount(server) == 1
    assert endless.result().status_code == 503
    assert "more than 0.5 s (the model's `max_run_seconds`)" in endless.result().text
    assert behind_it.result().json()["y"] == 3
    assert restarts(server, "timed") == 1
    assert server.metric("openvino_refusals_total", reason="run_too_long") == 1


def test_a_run_past_its_memory_is_ended(server):
    def resize(side):
        body = {"x": PICTURE, "sizes": [1, 1, side, side]}
        return server.post("/v2/models/resize/generate", json=body)

    reply = resize(22400)
    assert reply.status_code == 503
    assert "200000000 bytes of memory (the model's `max_memory_bytes`)" in reply.text
    assert resize(4).json()["y"] == 3
    # No machine has this much, so the allocation itself fails.
    reply = resize(10**7)
    assert (reply.status_code, "ran out of memory" in reply.text) == (503, True)
    assert resize(4).json()["y"] == 3


def test_an_abandoned_run_is_ended_and_holds_up_no_rollout(server, root):
    def abandon():
        with pytest.raises(requests.Timeout):
            count(server, "loop", ENDLESS, timeout=0.3)

    abandon()
    eventually(lambda: "after all its callers had left" in server.log)
    assert count(server, "loop", 3).json()["y"] == 3
    abandon()
    graphs.save(root / "loop", graphs.counter(step=2))
    graphs.save(root / "m", graphs.adder(1.5))
    eventually(lambda: count(server, "loop", 3).json()["y"] == 6)
    eventually(lambda: amount(server) == 1.5)
    eventually(lambda: len(server.model_processes()) == 4)


def test_a_pipeline_s_log_lines_and_errors_come_from_its_process(server):
    assert probe.over_grpc(server) == {"text_output": b"4!"}
    assert probe.over_rest(server, id="seven", crash="").status_code == 500
    assert "[request id: seven] preprocessing" in server.log
    assert "[request id: seven] ZeroDivisionError: crashed as asked" in server.log


def test_a_model_comes_back_from_its_verified_copy(server, root):
    pid = int(probe.over_rest(server, pid="").json()["text_output"])
    (root / "probe/model.onnx").write_bytes(b"corrupt")
    (root / "probe/pipeline.py").write_text("raise SystemExit")
    eventually(lambda: "cannot load model 'probe'" in server.log)
    for folder in server.scratch.glob("mlserver-onnx-openvino-*"):
        shutil.rmtree(folder)
    with probe.held(server) as held:
        psutil.Process(pid).send_signal(signal.SIGSEGV)
        assert "the model's process died of SIGSEGV" in held.result().text
        assert server.get("/v2/models/probe/ready").status_code == 503
        assert server.get("/v2/health/ready").status_code == 503
    assert probe.over_rest(server).json()["text_output"] == "4!"
    assert server.get("/v2/models/probe/ready").ok
    # This one is in the server, and now needs the CPU provider for the first time.
    reply = server.post(
        "/v2/models/m/infer", **v2.framed(x=np.full((1, 1), np.nan, "f"))
    )
    assert reply.ok, reply.text
    assert server.metric("openvino_fallbacks_total", model="m", scope="request") == 1


def test_a_process_that_stops_responding_is_not_ready_and_is_replaced(server):
    before = restarts(server, "timed")
    processes = set(server.model_processes())
    count(server, "timed", ENDLESS)
    assert count(server, "timed", 1).ok
    (process,) = set(server.model_processes()) - processes
    process.suspend()
    eventually(lambda: server.get("/v2/models/timed/ready").status_code == 503)
    eventually(lambda: restarts(server, "timed") == before + 2)
    assert "did not respond" in server.log
    assert count(server, "timed", 3).json()["y"] == 3
