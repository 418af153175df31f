"""gRPC by its specification, on a real server. Stock mode shows what grpcio does."""

import gzip
import queue
import urllib.parse

import grpc
import ngh2
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from mlserver.grpc import dataplane_pb2 as pb
from numpy.testing import assert_array_equal

from tests.support import probe, v2
from tests.support.http2 import GRPC, INFER, Http2Client, framed
from tests.support.server import eventually
from tests.support.shared_server import LIMIT

X = np.array([[1, 3, 2]], np.float32)
MESSAGE = v2.grpc_request("add", x=X).SerializeToString()
SERVICE = "inference.GRPCInferenceService"
STREAM = f"/{SERVICE}/ModelStreamInfer"
fast_only = pytest.mark.parametrize("mode", ["fast"])


@pytest.fixture
def client(server):
    with Http2Client(server.grpc_port) as made:
        yield made


@pytest.fixture
def channel(server):
    with server.channel() as made:
        yield made


def code(reply):
    number = int(reply.headers["grpc-status"])
    return next(each.name for each in grpc.StatusCode if each.value[0] == number)


def answer(reply):
    assert code(reply) == "OK", reply
    return v2.grpc_read(pb.ModelInferResponse.FromString(bytes(reply.body[5:])))["y"]


def in_flight(server):
    return server.metric("openvino_requests_in_flight", model="probe")


def probe_message(**parameters):
    request = v2.grpc_request("probe", text_input=probe.TEXT)
    for key, value in parameters.items():
        request.parameters[key].string_param = value
    return framed(request.SerializeToString())


def test_a_message_may_be_split_over_any_frames(client):
    stream = client.start()
    for byte in framed(MESSAGE):
        client.send(stream, bytes([byte]))
    client.send(stream, b"", end=True)
    assert_array_equal(answer(client.reply(stream)), X + 10)


def test_a_frame_may_hold_several_messages(client):
    reply = client.call(framed(MESSAGE) * 3, STREAM)
    assert (code(reply), reply.body.count((X + 10).tobytes())) == ("OK", 3)


@pytest.mark.parametrize("coding", [grpc.Compression.Gzip, grpc.Compression.Deflate])
@pytest.mark.parametrize("rows", [100, 500_000])
def test_compressed_requests(channel, coding, rows):
    x = np.tile(X, (rows, 1))
    request = v2.grpc_request("add", x=x)
    response = v2.stub(channel).ModelInfer(request, compression=coding)
    assert_array_equal(v2.grpc_read(response)["y"], x + 10)


def test_a_message_that_inflates_past_the_limit_is_refused(client):
    bomb = framed(gzip.compress(MESSAGE + bytes(LIMIT * 5)), compressed=True)
    reply = client.call(bomb, headers=GRPC | {"grpc-encoding": "gzip"})
    assert code(reply) == "RESOURCE_EXHAUSTED"


@fast_only
@pytest.mark.parametrize("path", [INFER, STREAM])
def test_the_limit_is_checked_before_the_message_arrives(server, client, path):
    before = server.metric("openvino_refusals_total", reason="too_large")
    stream = client.start(path, GRPC | {"x-request-id": "big"})
    client.send(stream, framed(bytes(LIMIT + 1))[:5])
    reply = client.reply(stream)
    assert (code(reply), reply.headers["x-request-id"]) == ("RESOURCE_EXHAUSTED", "big")
    assert "MLSERVER_OPENVINO_MAX_REQUEST_BYTES" in reply.headers["grpc-message"]
    assert server.metric("openvino_refusals_total", reason="too_large") == before + 1


@fast_only
@pytest.mark.parametrize(
    ("body", "headers", "expected", "message"),
    [
        (b"", {}, "UNIMPLEMENTED", "got none"),
        (framed(MESSAGE) * 2, {}, "UNIMPLEMENTED", "got more"),
        (framed(MESSAGE)[:-1], {}, "INTERNAL", "middle of a message"),
        (b"\2" + framed(MESSAGE)[1:], {}, "INTERNAL", "compression flag"),
        (framed(MESSAGE, True), {}, "INTERNAL", "no grpc-encoding"),
        (framed(MESSAGE, True), {"grpc-encoding": "gzip"}, "INTERNAL", "valid gzip"),
        (framed(MESSAGE, True), {"grpc-encoding": "zstd"}, "UNIMPLEMENTED", "'zstd'"),
        (framed(MESSAGE), {"grpc-timeout": "soon"}, "INTERNAL", "grpc-timeout"),
        (framed(MESSAGE), {"key-bin": "!"}, "INTERNAL", "base64"),
        (framed(b"\xff"), {}, "INVALID_ARGUMENT", "not a ModelInferRequest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_call_fails_alone(client, body, headers, expected, message):
    reply = client.call(body, headers=GRPC | headers)
    assert (code(reply), reply.body) == (expected, b"")
    assert message in reply.headers["grpc-message"]
    assert "gzip" in reply.headers["grpc-accept-encoding"]
    assert_array_equal(answer(client.call(framed(MESSAGE))), X + 10)


@fast_only
def test_what_is_not_grpc_gets_an_http_error(server, client):
    reply = client.call(b"{}", headers={"content-type": "application/json"})
    assert reply.headers[":status"] == "415"
    assert "takes gRPC" in server.http.get(f"http://{server.grpc_address}/v2").text


def test_an_unknown_method_is_unimplemented(client):
    assert code(client.call(framed(b""), f"/{SERVICE}/Nothing")) == "UNIMPLEMENTED"


def test_a_status_message_is_percent_encoded(client, channel):
    request = v2.grpc_request("日本 100%\n", x=X)
    text = client.call(framed(request.SerializeToString())).headers["grpc-message"]
    assert "%E6%97%A5%E6%9C%AC 100%25%0A" in text
    with pytest.raises(grpc.RpcError) as caught:
        v2.stub(channel).ModelInfer(request)
    assert caught.value.details() == urllib.parse.unquote(text)


@fast_only
def test_the_server_itself_ends_a_call_at_its_deadline(server, client, tmp_path):
    message = probe_message(touch=str(tmp_path / "ran"))
    with probe.held(server):
        reply = client.call(message, headers=GRPC | {"grpc-timeout": "100m"})
        assert code(reply) == "DEADLINE_EXCEEDED"
        assert in_flight(server) == 1
        # A round trip through the worker, so that it has heard of the withdrawal.
        probe.over_rest(server, raw=True, x=1)
    assert probe.over_rest(server).ok
    assert not (tmp_path / "ran").exists()


@fast_only
def test_a_callers_deadline_is_never_blamed_on_the_models_timeout(server, client):
    def timeouts():
        return server.metric("openvino_refusals_total", model="probe", reason="timeout")

    before, codes = timeouts(), set()
    with probe.held(server):
        # The queue's timer and the call's are due together, and either may go first.
        for microseconds in range(5000, 9000, 97):
            headers = GRPC | {"grpc-timeout": f"{microseconds}u"}
            codes.add(code(client.call(probe_message(), headers=headers)))
    assert codes == {"DEADLINE_EXCEEDED"}
    assert timeouts() == before


@pytest.mark.parametrize("path", [INFER, STREAM])
def test_a_cancelled_call_gives_up_its_place(server, client, path):
    with probe.held(server):
        stream = client.start(path)
        client.send(stream, probe_message(), end=path == INFER)
        eventually(lambda: in_flight(server) == 2)
        client.cancel(stream)
        eventually(lambda: in_flight(server) == 1)


@fast_only
def test_keepalive_pings_are_answered_however_often_they_come(client):
    for _ in range(200):
        client.ping()
    assert_array_equal(answer(client.call(framed(MESSAGE))), X + 10)
    assert not client.events(ngh2.GoAwayReceived)


def test_another_runtime_streams_both_ways_and_sees_the_metadata(channel):
    def request(value):
        message = pb.ModelInferRequest(model_name="count")
        contents = {"int_contents": [value]}
        message.inputs.add(name="n", datatype="INT32", shape=[1], contents=contents)
        return message

    requests = queue.Queue()
    call = v2.stub(channel).ModelStreamInfer(
        iter(requests.get, None), metadata=[("x-colour", "red")]
    )
    for value in (2, 1):
        requests.put(request(value))
        for expected in range(value):
            assert next(call).outputs[0].contents.int_contents == [expected]
    requests.put(None)
    assert list(call) == []
    assert dict(call.trailing_metadata())["x-colour-seen"] == "red"


def test_health(channel):
    health, status = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
    for name in ("", SERVICE):
        request = health_pb2.HealthCheckRequest(service=name)
        assert health.Check(request).status == status.SERVING
    unknown = health_pb2.HealthCheckRequest(service="nothing")
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(unknown)
    assert next(health.Watch(unknown)).status == status.SERVICE_UNKNOWN


def test_reflection_describes_every_service_that_it_lists(channel, client):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "ModelInfer" in services[SERVICE].methods_by_name
    assert "grpc.health.v1.Health" in services
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    assert (
        SERVICE.encode() in client.call(framed(request.SerializeToString()), path).body
    )
