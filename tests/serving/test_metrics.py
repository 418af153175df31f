import re

import grpc
import numpy as np
import pytest

from tests.support import v2
from tests.support.server import PROJECT

X = np.ones((2, 2), np.float32)
PATH = "/v2/models/{model_name}/versions/{model_version}/infer"
V9 = {"model": "add", "version": "v9"}


def test_a_request_moves_mlserver_s_metrics_and_ours(server):
    expected = [
        ("model_infer_request_success_total", V9, 2),
        ("model_infer_request_failure_total", V9, 1),
        ("model_infer_request_duration_count", V9, 3),
        ("rest_server_requests_total", {"path": PATH, "status_code": "200"}, 1),
        ("rest_server_request_duration_seconds_count", {"path": PATH}, 2),
        ("rest_server_requests_in_progress", {}, 0),
        ("grpc_server_started_total", {"grpc_method": "ModelInfer"}, 2),
        (
            "grpc_server_handled_total",
            {"grpc_method": "ModelInfer", "grpc_code": "OK"},
            1,
        ),
        ("grpc_server_handled_total", {"grpc_code": "NOT_FOUND"}, 1),
        ("grpc_server_handling_seconds_count", {"grpc_method": "ModelInfer"}, 2),
        ("openvino_queue_seconds_count", V9, 2),
        ("openvino_inference_seconds_count", V9, 2),
        ("openvino_codec_seconds_count", V9 | {"direction": "encode"}, 2),
        ("openvino_batch_rows_sum", V9, 4),
        ("openvino_refusals_total", V9 | {"reason": "invalid"}, 1),
        ("openvino_fallbacks_total", V9 | {"scope": "request"}, 1),
        ("openvino_queue_depth", V9, 0),
        ("openvino_requests_in_flight", V9, 0),
    ]
    before = [server.metric(name, **labels) for name, labels, _ in expected]
    server.post("/v2/models/add/versions/v9/infer", json=v2.plain(x=X))
    server.post("/v2/models/add/versions/v9/infer", json={})
    with server.channel() as channel:
        v2.stub(channel).ModelInfer(v2.grpc_request("add", "v9", x=X * np.nan))
        with pytest.raises(grpc.RpcError):
            v2.stub(channel).ModelInfer(v2.grpc_request("nobody", x=X))
    for (name, labels, rise), start in zip(expected, before, strict=True):
        assert server.metric(name, **labels) - start == rise, name
    provider = V9 | {"provider": "OpenVINOExecutionProvider"}
    assert server.metric("openvino_model_provider", **provider) == 1


def test_unknown_names_become_no_labels(server):
    server.post("/v2/models/invented/infer", json=v2.plain(x=X))
    server.post("/v2/models/add/versions/invented/infer", json=v2.plain(x=X))
    server.get("/v2/models/invented/ready")
    server.get("/invented")
    requests, form = [v2.grpc_request("invented", x=X)], [("x-stream-form", "mlserver")]
    with server.channel() as channel:
        assert "not found" in next(v2.triton_stream(channel, requests)).error_message
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            list(v2.stub(channel).ModelStreamInfer(iter(requests), metadata=form))
    assert "invented" not in str(server.metrics())


# tests/transports/http/test_generation.py reads these from a model that has them.
OF_GENERATORS = {
    "openvino_time_to_first_token_seconds_bucket",
    "openvino_time_between_tokens_seconds_bucket",
    *("openvino_drafted_tokens_total", "openvino_accepted_tokens_total"),
    *("openvino_tokens_total", "openvino_preemptions_total"),
    *("openvino_prefix_cache_bytes", "openvino_prefix_cache_evictions_total"),
}


def test_the_series_that_alerts_watch_start_at_zero(server):
    found = {
        (sample.name, sample.labels.get("reason"))
        for sample in server.metrics()
        if sample.labels.get("model") == "mnist" and sample.value == 0
    }
    assert found >= {
        ("openvino_refusals_total", "internal"),
        ("openvino_restarts_total", None),
    }


def test_the_dashboard_and_the_alerts_name_real_metrics(server):
    server.post("/v2/models/add/infer", json={})
    server.post("/v2/repository/models/image/load")
    texts = [path.read_text() for path in (PROJECT / "deploy").rglob("*.*")]
    texts += [(PROJECT / "docs/operations.md").read_text()]
    pattern = r"\b(?:openvino|model_infer|rest_server|grpc_server)_[a-z_]+"
    named = set(re.findall(pattern, "".join(texts)))
    real = {sample.name for sample in server.metrics()} | OF_GENERATORS
    assert len(named) > 8
    assert named <= real | {name.removesuffix("_bucket") for name in real}
