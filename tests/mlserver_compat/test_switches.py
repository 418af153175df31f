"""The API key, TLS, model control and starting without a broken model, all at once."""

import re

import grpc
import numpy as np
import pytest
import requests
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from mlserver.grpc import dataplane_pb2 as pb

from tests.support import graphs, v2
from tests.support.server import REPOSITORY, Server, eventually

KEY = "Some-Secret_1"
BEARER = {"authorization": f"Bearer {KEY}"}
X = np.ones((1, 500_000), np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("switches")
    for name in ("m", "broken"):
        path = graphs.save(folder / name, graphs.adder(1))
        graphs.save_settings(folder / name)
    path.write_bytes(b"junk")
    issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "Cert.pem")
    issued.private_key_pem.write_to_path(folder / "Key.pem")
    return folder


@pytest.fixture(scope="module", params=[("fast", REPOSITORY), ("stock", None)])
def server(request, folder):
    with Server(
        folder,
        debug=True,
        cors_settings={"allow_origins": ["*"], "allow_methods": ["*"]},
        openvino_server=request.param[0],
        model_repository_implementation=request.param[1],
        openvino_frontends=2,
        openvino_api_key=KEY,
        openvino_tls_cert=str(folder / "Cert.pem"),
        openvino_tls_key=str(folder / "Key.pem"),
        openvino_model_control=False,
        openvino_exit_on_error=False,
    ) as server:
        server.url = server.url.replace("http:", "https:")
        server.http.verify = str(folder / "ca.pem")
        yield server.wait()
        # The client keeps its connection open, and does not confirm TLS's close.
        server.wait().process.terminate()
        assert server.process.wait(20) == 0
        assert KEY not in server.log


@pytest.fixture(params=range(2))
def channel(server, folder):
    """Two connections in a row come to different front ends."""
    trusted = grpc.ssl_channel_credentials((folder / "ca.pem").read_bytes())
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(server.grpc_address, trusted, options) as channel:
        yield channel


@pytest.mark.parametrize("connection", range(2))
def test_rest_needs_the_key_except_for_health(server, connection):
    server.http.close()
    request = v2.framed(x=X)
    request["headers"] |= BEARER
    assert (v2.read(server.post("/v2/models/m/infer", **request))["y"] == 2).all()
    assert server.get("/v2/models/m", headers={"Authorization": f"bearer  {KEY}"}).ok
    for given in (None, KEY, f"Bearer {KEY.lower()}", f"Bearer {KEY}x", "Bearer é"):
        headers = {"Authorization": given}
        for reply in (
            server.post("/v2/models/m/generate", json={"x": 1}, headers=headers),
            server.post("/v2/models/nobody/infer", json={}, headers=headers),
            server.post("/v2/repository/index", headers=headers),
            server.get("/v2/models/m", headers=headers),
            server.get("/v2/docs", headers=headers),
        ):
            assert reply.status_code == 401
            assert reply.headers["WWW-Authenticate"] == "Bearer"
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/m/ready"):
        assert server.get(path).ok
    preflight = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    assert server.http.options(f"{server.url}/v2/models/m/infer", headers=preflight).ok
    request["headers"] |= {
        "Origin": "https://app.test",
        "X-Request-Id": f"at{connection}",
    }
    reply = server.post("/v2/models/m/infer", **request)
    assert reply.headers["Access-Control-Allow-Origin"] == "*"
    access = rf"\[request id: at{connection}\] 127.* - .POST /v2/models/m/infer"
    eventually(lambda: re.search(access, server.log))


def test_grpc_needs_the_key_except_for_health(channel):
    stub, request = v2.stub(channel), v2.grpc_request("m", x=X)
    response = stub.ModelInfer(request, metadata=list(BEARER.items()))
    assert (v2.grpc_read(response)["y"] == 2).all()
    for metadata in ([], [("authorization", "Bearer other")]):
        for call in (
            lambda **options: stub.ModelInfer(request, **options),
            lambda **options: next(stub.ModelStreamInfer(iter([request]), **options)),
            lambda **options: stub.RepositoryIndex(
                pb.RepositoryIndexRequest(), **options
            ),
        ):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                call(metadata=metadata)
    assert stub.ServerReady(pb.ServerReadyRequest()).ready
    assert HealthStub(channel).Check(HealthCheckRequest()).status == 1


def test_neither_port_answers_without_tls(server):
    with pytest.raises(requests.ConnectionError):
        server.http.get(f"http://127.0.0.1:{server.port}/v2/health/live")
    with server.channel() as plain, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        v2.stub(plain).ServerLive(pb.ServerLiveRequest(), timeout=30)


def test_models_cannot_be_loaded_or_unloaded(server, channel):
    for action in ("load", "unload"):
        reply = server.post(f"/v2/repository/models/m/{action}", headers=BEARER)
        assert (reply.status_code, "MODEL_CONTROL" in reply.text) == (403, True)
    request = pb.RepositoryModelUnloadRequest(model_name="m")
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        v2.stub(channel).RepositoryModelUnload(request, metadata=list(BEARER.items()))
    assert server.get("/v2/models/m/ready").ok


def test_the_broken_model_is_left_out_and_named(server):
    assert server.get("/v2/models/broken/ready").status_code == 404
    assert "cannot load model 'broken'" in server.log


def test_a_storm_of_refusals_is_summarised_in_the_log(server):
    for _ in range(150):
        server.get("/v2/storm")
    eventually(lambda: "more requests in 5 s, reason=unauthenticated" in server.log)
    assert server.log.count("/v2/storm status=401") <= 100
    assert server.metric("openvino_refusals_total", reason="unauthenticated") >= 150


def test_a_key_that_is_no_certificate_ends_the_start(folder):
    files = {
        f"openvino_tls_{name}": str(folder / "Key.pem") for name in ("cert", "key")
    }
    with Server(folder, **files) as server:
        assert server.process.wait(30) == 1
        assert server.log.splitlines()[-1].startswith(
            "error: MLSERVER_OPENVINO_TLS_CERT"
        )


def test_a_switch_that_comes_too_late_ends_the_server(folder):
    settings = {
        "model_repository_implementation": None,
        "load_models_at_startup": False,
    }
    with Server(folder, openvino_api_key=KEY, **settings) as server:
        with pytest.raises(requests.RequestException):
            server.wait("/v2/health/live").post(
                "/v2/repository/models/m/load"
            ).raise_for_status()
        assert server.process.wait(30) == 1
        assert "MLSERVER_OPENVINO_API_KEY cannot be honoured" in server.log
