"""A backend that answers in parts, behind the real handle and the real routes."""

import asyncio
import gc
import json
import weakref

import pytest

from mlserver_onnx_openvino.config.settings import ModelOptions
from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.protocols.interface import ContentTypes, ModelInterface
from mlserver_onnx_openvino.serving.handle import ModelHandle
from mlserver_onnx_openvino.transports.context import ServerContext
from mlserver_onnx_openvino.transports.http.dispatch import DispatchMiddleware
from mlserver_onnx_openvino.transports.http.inference import InferenceApp
from mlserver_onnx_openvino.transports.http.request import V2Request
from mlserver_onnx_openvino.transports.server.server import AsgiServer
from tests.support.backends import PartsBackend
from tests.support.server import free_ports


class Rig(PartsBackend):
    """The model, the directory and the metrics."""

    rest_in_progress = 0

    def __init__(self):
        super().__init__()
        self.statuses = asyncio.Queue()
        interface = ModelInterface("parts", None, self.info, ContentTypes())
        self.handle = ModelHandle(interface, self, ModelOptions())

    def infer(self, request):
        pytest.fail("a stream route must not ask for the whole result")

    def handle_for(self, name, version):
        return self.handle

    def record(self, key, seconds):
        self.statuses.put_nowait(key[1])

    async def event_after(self, part):
        self.parts.put_nowait(part)
        await self.reader.readuntil(b"data: ")
        return json.loads(await self.reader.readline())


@pytest.fixture
async def rig():
    made, (port,) = Rig(), free_ports(1)
    context = ServerContext(made, made, lambda _: ())
    server = AsgiServer(
        DispatchMiddleware(context, InferenceApp(context, True), None, False)
    )
    await server.listen("127.0.0.1", port)
    made.reader, made.writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v2/models/parts/generate_stream HTTP/1.1\r\nContent-Length: 8"
    made.writer.write(head + b'\r\nHost: x\r\n\r\n{"x": 0}')
    yield made
    made.writer.close()
    await server.stop(0)


async def test_each_part_is_sent_before_the_next_is_made(rig):
    assert [(await rig.event_after(part))["x"] for part in (1, 2)] == [1, 2]
    assert rig.handle.admission.in_flight.total() == 1
    rig.parts.put_nowait(None)
    assert (await rig.statuses.get(), rig.handle.admission.in_flight.total()) == (
        200,
        0,
    )


async def test_an_error_before_the_first_part_has_its_status(rig):
    rig.parts.put_nowait(InvalidRequest("early"))
    assert (await rig.reader.readline()).startswith(b"HTTP/1.1 400")


async def test_a_later_error_is_the_last_event(rig):
    await rig.event_after(1)
    assert (await rig.event_after(InvalidRequest("late")))["error"] == "late"
    assert await rig.reader.readuntil(b"0\r\n\r\n") == b"\n\r\n0\r\n\r\n"
    assert await rig.statuses.get() == 400


async def test_a_caller_who_leaves_ends_the_stream(rig):
    await rig.event_after(1)
    rig.writer.close()
    await rig.writer.wait_closed()
    # Only a write shows that it has not just shut its sending side.
    rig.parts.put_nowait(2)
    assert await rig.statuses.get() == 499
    assert (rig.is_stream_open, rig.handle.admission.in_flight.total()) == (False, 0)


@pytest.mark.parametrize("caller_leaves", [False, True])
async def test_a_request_is_freed_without_a_garbage_collection(rig, caller_leaves):
    """It holds its body and its model, and a busy server may never collect garbage."""
    gc.collect()
    gc.disable()
    try:
        await rig.event_after(1)
        freed = asyncio.Event()
        (request,) = (each for each in gc.get_objects() if type(each) is V2Request)
        weakref.finalize(request, freed.set)
        del request
        if caller_leaves:
            rig.writer.close()
        rig.parts.put_nowait(2 if caller_leaves else None)
        await asyncio.wait_for(freed.wait(), 10)
    finally:
        gc.enable()
