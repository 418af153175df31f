"""The fast server around a small application, on an event loop in another thread."""

import asyncio
import threading

import pytest
import uvloop

from mlserver_onnx_openvino.transports.context import CANCELS
from mlserver_onnx_openvino.transports.server.server import AsgiServer
from tests.support.server import free_ports


class App:
    """Each path does what its name says. `seen` notes what the tests cannot see."""

    def __init__(self):
        self.seen, self.go = [], threading.Event()

    async def __call__(self, scope, receive, send):
        async def start(*headers, status=200):
            message = {"status": status, "headers": list(headers)}
            await send({"type": "http.response.start", **message})

        async def body(data, more=False):
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def whole(data, *headers, status=200):
            await start((b"content-length", b"%d" % len(data)), *headers, status=status)
            await body(data)

        path = scope["path"]
        if path.startswith("/held"):
            self.seen.append("held")
            while not self.go.is_set():
                await asyncio.sleep(0.005)
        if path == "/refuse":
            await whole(b"no", status=413)
            return
        received, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            received += message.get("body", b"")
        if path == "/crash":
            raise RuntimeError("as asked")
        if path == "/wait":
            self.seen.append("waiting")
            self.seen.append((await receive())["type"])
        elif path.endswith("/work"):
            # As our routes do, it counts on being cancelled, and calls nothing more.
            scope[CANCELS] = True
            self.seen.append("waiting")
            try:
                await asyncio.Event().wait()
            finally:
                self.seen.append("cancelled")
        elif path == "/inject":
            await whole(b"", (b"x", b"a\r\nset-cookie: b"))
        elif path == "/long":
            await start((b"content-length", b"1"))
            await body(b"too long")
        elif path in ("/parts", "/broken"):
            await start()
            for part in (b"a", b"", b"bc"):
                await body(part, more=True)
            if path == "/parts":
                await body(b"")
        elif path == "/flood":
            await start()
            for number in range(256):
                await body(bytes(1 << 18), more=True)
                self.seen.append(number)
            await body(b"")
        else:
            self.scope = scope
            await whole(received)


@pytest.fixture(scope="module")
def loop():
    running = uvloop.new_event_loop()
    thread = threading.Thread(target=running.run_forever)
    thread.start()
    yield running
    running.call_soon_threadsafe(running.stop)
    thread.join()
    running.close()


@pytest.fixture
def app(loop):
    async def start():
        server = AsgiServer(made)
        await server.listen("127.0.0.1", made.port)
        return server

    async def turns():
        for _ in range(50):
            await asyncio.sleep(0)

    made = App()
    (made.port,) = free_ports(1)
    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    made.connections = server._state.connections  # noqa: SLF001
    made.stop = lambda grace: asyncio.run_coroutine_threadsafe(server.stop(grace), loop)
    # Returns once the server has had every chance to act on what it has been sent.
    made.settle = lambda: asyncio.run_coroutine_threadsafe(turns(), loop).result()
    yield made
    made.go.set()
    made.stop(0).result()
