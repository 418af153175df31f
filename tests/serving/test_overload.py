"""The model `probe` works on one request at a time, and lets two wait."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests

from tests.support import probe
from tests.support.server import eventually


def in_flight(server):
    return server.metric("openvino_requests_in_flight", model="probe")


def test_a_full_queue_refuses_and_harms_no_one_else(server):
    with ThreadPoolExecutor() as pool:
        with probe.held(server) as first:
            waiting = [pool.submit(probe.over_rest, server) for _ in range(2)]
            eventually(lambda: in_flight(server) == 3)
            reply = probe.over_rest(server, id="late")
            assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
            assert (reply.json()["id"], "max_queue" in reply.text) == ("late", True)
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                probe.over_grpc(server)
            assert (
                server.post("/v2/models/add/generate", json={"x": 1}).json()["y"] == 11
            )
        assert all(future.result().ok for future in [first, *waiting])


@pytest.mark.parametrize(
    ("send", "error"),
    [(probe.over_rest, requests.Timeout), (probe.over_grpc, grpc.RpcError)],
)
def test_a_request_whose_caller_is_gone_is_not_run(server, tmp_path, send, error):
    with probe.held(server):
        with pytest.raises(error):
            send(server, timeout=0.3, touch=str(tmp_path / "ran"))
        eventually(lambda: in_flight(server) == 1)
        # A round trip through the worker, so that it has heard of the withdrawal.
        probe.over_rest(server, raw=True, x=1)
    assert probe.over_rest(server).ok
    assert not (tmp_path / "ran").exists()
