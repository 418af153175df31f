"""One server with every optional setting of MLServer's that touches our routes."""

import gzip
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support import generators, graphs, probe, v2
from tests.support.server import Server

BODY = v2.plain(x=np.zeros((1, 1), np.float32))
GRPC_LIMIT = 1000
ORIGIN = "http://app.example"
TILE = graphs.model(
    [graphs.node("Tile", "x times", "y")],
    [graphs.tensor("x", shape=["n", 1])],
    [graphs.tensor("y", shape=["n", 1000])],
    times=[1, 1000],
)


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = queue.Queue()

    def Export(self, request, context):
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                for span in scope.spans:
                    self.spans.put(span)
        return otlp.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector(mode):
    """One for each mode, so that neither finds the other's spans."""
    servicer, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(servicer, listener)
    servicer.address = f"127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield servicer
    listener.stop(0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector, mode):
    root = tmp_path_factory.mktemp("models")
    graphs.save(root / "one", graphs.adder(1))
    graphs.save(root / "two", graphs.adder(2))
    graphs.save(root / "tile", TILE)
    generators.save_decoder_only(root / "chat")
    graphs.save_settings(root / "chat", {"providers": ["CPUExecutionProvider"]})
    probe.save(root / "probe", timeout=0.2, threads=1)
    with Server(
        root,
        env={"OTEL_BSP_SCHEDULE_DELAY": "50"},
        tracing_server=collector.address,
        cors_settings={"allow_origins": [ORIGIN], "allow_methods": ["POST"]},
        root_path="/behind/proxy",
        use_structured_logging=True,
        cache_enabled=True,
        grpc_max_message_length=GRPC_LIMIT,
        openvino_server=mode,
    ) as running:
        yield running.wait()


def test_cors(server):
    path, headers = "/v2/models/one/infer", {"Origin": ORIGIN}
    preflight = headers | {"Access-Control-Request-Method": "POST"}
    for reply in (
        server.post(path, json=BODY, headers=headers),
        server.post(path, json={}, headers=headers),
        server.http.options(server.url + path, headers=preflight),
    ):
        assert reply.headers["Access-Control-Allow-Origin"] == ORIGIN


def test_tracing_continues_the_caller_s_trace(server, collector):
    def span_named(name):
        spans = iter(lambda: collector.spans.get(timeout=30), None)
        return next(s for s in spans if s.name == name and s.trace_id == b"\xab" * 16)

    parent = ("traceparent", f"00-{'ab' * 16}-{'cd' * 8}-01")
    server.post("/v2/models/one/infer", json=BODY, headers=dict([parent]))
    assert (
        span_named("POST /v2/models/{model_name}/infer").parent_span_id == b"\xcd" * 8
    )
    with server.channel() as channel:
        request = v2.grpc_request("one", x=np.zeros((1, 1), np.float32))
        v2.stub(channel).ModelInfer(request, metadata=[parent])
    assert span_named("/inference.GRPCInferenceService/ModelInfer").end_time_unix_nano


@pytest.mark.parametrize(
    ("model", "body", "stages", "counts"),
    [
        ("one", BODY, ["queue", "run"], {}),
        (
            "chat",
            {"text_input": "hello", "max_tokens": 3},
            ["queue", "prefill", "decode"],
            {"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 3},
        ),
    ],
)
def test_a_request_has_a_span_for_each_stage(
    server, collector, model, body, stages, counts
):
    trace, found = bytes([len(stages)] * 16), []
    parent = {"traceparent": f"00-{trace.hex()}-{'cd' * 8}-01"}
    assert server.post(f"/v2/models/{model}/generate", json=body, headers=parent).ok
    # The middleware has spans for each message too, with longer names.
    while len(found) <= len(stages):
        span = collector.spans.get(timeout=30)
        if span.trace_id == trace and span.name.count(" ") < 2:
            found.append(span)
    *own, whole = sorted(found, key=lambda span: span.kind)
    assert [span.name for span in own] == stages
    for span in own:
        facts = {
            a.key: a.value.int_value or a.value.string_value for a in span.attributes
        }
        assert facts.items() >= {"gen_ai.request.model": model, **counts}.items()
        assert span.parent_span_id == whole.span_id
        assert (
            span.start_time_unix_nano
            <= span.end_time_unix_nano
            <= whole.end_time_unix_nano
        )


def test_under_a_root_path_and_a_cache_each_model_gives_its_own_answer(server):
    for name, expected in [("one", 1), ("two", 2)]:
        reply = server.post(f"/v2/models/{name}/infer", json=BODY | {"id": "same"})
        assert v2.read(reply) == {"y": expected}
        assert reply.headers["X-Request-Id"] == "same"


@pytest.mark.parametrize(("model", "rows"), [("one", GRPC_LIMIT), ("tile", 1)])
def test_mlserver_s_grpc_limit_holds_both_ways(server, model, rows):
    request = v2.grpc_request(model, x=np.zeros((rows, 1), np.float32))
    with server.channel() as channel, pytest.raises(grpc.RpcError) as caught:
        v2.stub(channel).ModelInfer(request)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(GRPC_LIMIT) in caught.value.details()


def test_structured_logs_stay_json(server):
    probe.over_rest(server, id='"\\\n', crash=True)
    entries = [
        json.loads(line) for line in server.log.splitlines() if "request id" in line
    ]
    assert entries[-1]["message"].startswith('[request id: "\\\\n] ')
    assert "ZeroDivisionError" in entries[-1]["message"]


def test_a_request_that_waited_past_the_timeout_is_not_run(server, tmp_path):
    with ThreadPoolExecutor() as pool, probe.held(server):
        late = pool.submit(probe.over_rest, server, touch=str(tmp_path / "ran"))
        reply = late.result(30)
    assert (reply.status_code, "`timeout`" in reply.text) == (503, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")
def test_bombs_are_refused_under_a_memory_cap(server):
    process = psutil.Process(server.process.pid)
    cap = process.memory_info().data + (512 << 20)
    process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
    four_gigabytes = gzip.compress(b" " * (1 << 24)) * 256
    for path in ("/v2/models/one/infer", "/v2/repository/index"):
        zipped = {"data": four_gigabytes, "headers": {"Content-Encoding": "gzip"}}
        assert server.post(path, **zipped).status_code == 413
        assert server.post(path, data=iter([b" " * (1 << 24)] * 48)).status_code == 413
    assert v2.read(server.post("/v2/models/one/infer", json=BODY)) == {"y": 1}
