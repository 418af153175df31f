"""Taking over MLServer's ports: which server answers, and what a taken port does."""

import socket
import threading

import grpc
import numpy as np
import pytest
from mlserver.grpc import dataplane_pb2 as pb

from tests.support import graphs, v2
from tests.support.server import REPOSITORY, Server, free_ports
from tests.support.traffic import amount

PORTS = ["http_port", "grpc_port", "metrics_port"]
X = np.zeros((1, 1), np.float32)


@pytest.fixture
def folder(tmp_path):
    graphs.save(tmp_path / "models/m", graphs.adder(1))
    graphs.save_settings(tmp_path / "models/m")
    return tmp_path / "models"


def test_the_mode_decides_which_server_answers(server, mode):
    expected = "uvicorn" if mode == "stock" else None
    assert server.get("/v2/health/live").headers.get("Server") == expected
    assert f"served in {mode} mode" in server.log


def test_without_the_fast_server_s_wheel_stock_mode_serves(folder, tmp_path):
    (tmp_path / "ngh2.py").write_text("raise ModuleNotFoundError('No module ngh2')")
    with Server(folder, env={"PYTHONPATH": str(tmp_path)}) as server:
        with server.wait().channel() as channel:
            response = v2.stub(channel).ModelInfer(v2.grpc_request("m", x=X))
        assert (amount(server), v2.grpc_read(response)) == (1, {"y": 1})
        assert "using stock mode, as the fast server is missing" in server.log


@pytest.mark.parametrize(
    ("taken", "repository", "mode", "shared"),
    [
        ("http_port", REPOSITORY, "fast", False),
        ("metrics_port", None, "fast", False),
        ("grpc_port", None, "fast", False),
        # As another gRPC server listens: grpcio would share the port without a word.
        ("grpc_port", None, "stock", True),
    ],
)
def test_a_taken_port_ends_the_server(folder, taken, repository, mode, shared):
    ports = free_ports(3)
    port = ports[PORTS.index(taken)]
    settings = {"model_repository_implementation": repository, "parallel_workers": 1}
    with (
        socket.create_server(("127.0.0.1", port), reuse_port=shared),
        Server(folder, ports=ports, openvino_server=mode, **settings) as server,
    ):
        assert server.process.wait(30) == 1
        assert server.log.splitlines()[-1] == (
            f"error: cannot listen on 127.0.0.1:{port} ({taken}): "
            "Address already in use"
        )
        assert "Traceback" not in server.log


def test_an_invalid_setting_ends_the_server_and_its_workers(folder):
    with Server(folder, openvino_server="quick", parallel_workers=1) as server:
        assert server.process.wait(30) == 1
        assert server.log.splitlines()[-1].startswith("error: MLSERVER_OPENVINO_SERVER")


def test_a_first_load_into_a_running_server_fails_no_call(folder, mode):
    settings = {
        "model_repository_implementation": None,
        "load_models_at_startup": False,
    }
    failures, stop = [], threading.Event()

    def keep_calling():
        while not stop.wait(0.002):
            try:
                stub.ServerLive(pb.ServerLiveRequest(), timeout=30)
            except grpc.RpcError as error:
                failures.append(error)

    with (
        Server(folder, openvino_server=mode, **settings) as server,
        server.wait("/v2/health/live").channel() as channel,
    ):
        stub, caller = v2.stub(channel), threading.Thread(target=keep_calling)
        caller.start()
        try:
            stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="m"))
            assert v2.grpc_read(stub.ModelInfer(v2.grpc_request("m", x=X))) == {"y": 1}
        finally:
            stop.set()
            caller.join()
        assert failures == []
        # First on the connection that uvicorn already had, and then on a new one.
        assert amount(server) == 1
        server.http.close()
        assert amount(server.wait()) == 1
