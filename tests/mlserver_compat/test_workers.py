"""`parallel_workers`: processes for a user's pipeline, and workers for the others."""

import os
import re
import signal

import grpc
import numpy as np
import pytest
import requests

from tests.support import graphs, probe, v2
from tests.support.server import Server, eventually, is_alive
from tests.support.traffic import amount

ONLY_ONCE = """
import pathlib
from mlserver_onnx_openvino import Pipeline

class Once(Pipeline):
    def load(self):
        pathlib.Path("loaded").touch(exist_ok=False)
"""
SUBCLASS = """
import os
from mlserver_onnx_openvino import OpenVINOModel

class Where(OpenVINOModel):
    async def predict(self, payload):
        response = await super().predict(payload)
        response.outputs[0].name = str(os.getpid())
        return response
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("workers")
    graphs.save(root / "m/1", graphs.adder(1))
    graphs.save(root / "loop", graphs.counter())
    probe.save(root / "probe")
    graphs.save(root / "own", graphs.adder(1))
    graphs.save_settings(root / "own", implementation="own.Where")
    (root / "own/own.py").write_text(SUBCLASS)
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, parallel_workers=2) as server:
        yield server.wait()


def test_only_a_pipeline_and_an_own_predict_leave_the_server(server):
    assert re.search("'m' runs on .* in the server's process", server.log)
    assert re.search("'probe' runs on .* in 2 processes of its own", server.log)
    body = v2.plain(x=np.zeros((1, 1), np.float32))
    (pid,) = v2.read(server.post("/v2/models/own/infer", json=body))
    assert int(pid) in [worker.pid for worker in server.workers()]
    assert "DEPRECATED" not in server.log


def test_a_killed_process_fails_only_its_own_requests(server):
    pid = int(probe.over_rest(server, pid=True).json()["text_output"])
    with probe.held(server) as rest, probe.held(server, probe.over_grpc) as over_grpc:
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: rest.done() or over_grpc.done())
    failed = rest.result().status_code == 503
    assert failed != isinstance(over_grpc.exception(), grpc.RpcError)
    assert probe.over_rest(server).ok
    eventually(lambda: "'probe' is back" in server.log)


def test_a_version_that_fails_in_one_process_stays_in_none(server, root):
    before = len(server.model_processes())
    graphs.save(root / ".next", graphs.adder(2))
    graphs.save_settings(root / ".next", {"pipeline": {"type": "once.Once"}})
    (root / ".next/once.py").write_text(ONLY_ONCE)
    (root / ".next").rename(root / "m/2")
    eventually(lambda: "FileExistsError" in server.log)
    assert (amount(server), len(server.model_processes())) == (1, before)


def test_children_and_their_folders_end_with_a_killed_server(server):
    """This one comes last. A worker that has been replaced ends too."""
    server.workers()[0].kill()
    eventually(lambda: "is now ready" in server.log)
    with pytest.raises(requests.Timeout):
        server.post("/v2/models/loop/generate", json={"count": 10**10}, timeout=0.2)
    children = server.children()
    assert len(server.workers()) == 2
    server.process.kill()
    eventually(lambda: not any(map(is_alive, children)))
    assert not list(server.scratch.glob("mlserver-onnx-openvino-*"))
