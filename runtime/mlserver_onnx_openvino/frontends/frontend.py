"""Runs a front end, and has the methods that the main process can call on it."""

import asyncio
import functools
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Awaitable
from typing import Any

import grpc
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from np_gzip_core.streams import Buffer

from ..backends.remote.client import ModelClient
from ..config.server_settings import server_settings
from ..core.errors import RequestError
from ..core.runtime_tuning import tune_process
from ..ipc.handover import Handover
from ..ipc.log_relay import RelayHandler
from ..ipc.peer import Peer
from ..protocols.v2.grpc_codec import GrpcCodec
from ..serving.metrics import MetricsDelta, metrics
from ..serving.shared_counters import CounterTable, FixedCounter, SharedCounter
from ..transports.auth import ApiKey
from ..transports.context import RequestKey, ServerContext
from ..transports.grpc.app import GrpcApp
from ..transports.grpc.auth import AuthInterceptor
from ..transports.grpc.call import Call
from ..transports.grpc.inference import METHOD, SERVICE, ModelInfer
from ..transports.http.dispatch import DispatchMiddleware
from ..transports.http.inference import InferenceApp
from ..transports.http.routes import match
from ..transports.server.server import AsgiServer
from .backends import Connections, is_copying
from .messages import FrontEndSettings, Port, Report
from .relay import Relay
from .replica import RegistryReplica


async def serve(end: socket.socket, handover: Handover) -> None:
    """Never returns. The main process kills this one when it no longer needs it."""
    main_process = FrontEnd(handover).main_process
    loop = asyncio.get_running_loop()
    send_log = functools.partial(loop.call_soon_threadsafe, main_process.notify, "log")
    handler = RelayHandler(send_log)
    logging.root.addHandler(handler)
    handler.addFilter(lambda _: not is_copying.get())
    await main_process.open(end)
    await main_process.closed.wait()
    os._exit(1)


class _RequestTimes:
    """The `ServerMetrics` of a front end, which only keeps them for its next report."""

    def __init__(self) -> None:
        self.rest_in_progress = 0
        self.times = defaultdict[RequestKey, list[float]](list)

    def record(self, key: RequestKey, *seconds: float) -> None:
        self.times[key] += seconds


class FrontEnd:
    """The main process calls the public methods, starting with `start`."""

    def __init__(self, handover: Handover) -> None:
        self.main_process = Peer(self)
        self._handover = handover
        self._relay = Relay(self.main_process)
        self._times = _RequestTimes()
        self.receive = self._relay.receive
        self.send = self._relay.send
        self._servers: dict[int, AsgiServer] = {}
        # These are sockets for model clients, which wait here until they are taken.
        self._sockets: dict[int, socket.socket] = {}

    async def start(
        self, setup: FrontEndSettings, table: tuple[int, int, int], tag: int
    ) -> None:
        """Starts the servers.

        `tag` identifies the socket for the main process's models.
        """
        CounterTable.inherited = CounterTable(*table)
        self._handover.listen(self._on_socket)
        client = ModelClient()
        await client.join(self._take_socket(tag))
        registry = RegistryReplica(
            Connections(self.main_process, client, self._take_socket)
        )
        self._registry = registry
        self.update = registry.update
        self.note_fallback = registry.note_fallback
        self._context = ServerContext(registry, self._times, registry.event_headers)
        if key := server_settings().api_key:
            self._context.api_key = ApiKey(key.get_secret_value())
        self._servers = {
            Port.REST: self._rest_server(setup),
            Port.GRPC: self._grpc_server(setup),
        }
        tune_process()

    def report(self, released: dict[int, MetricsDelta] | None = None) -> Report:
        SharedCounter(FixedCounter.REST_REQUESTS).set(self._times.rest_in_progress)
        refusals = metrics().unrouted_refusals
        times = self._times.times
        versions = self._registry.take_increases() | (released or {})
        report = Report(versions, +refusals, dict(times))
        refusals.clear()
        times.clear()
        return report

    async def release(self, number: int) -> Report:
        return self.report(await self._registry.release(number))

    async def drain(self, grace: float) -> None:
        self._context.draining = True
        await asyncio.gather(
            self._servers[Port.GRPC].stop(grace), self._dispatcher.wait_until_idle()
        )

    async def stop(self, grace: float) -> None:
        await self._servers[Port.REST].stop(grace)

    def _on_socket(self, tag: int, passed: socket.socket) -> None:
        if server := self._servers.get(tag):
            server.adopt(passed)
        else:
            self._sockets[tag] = passed

    def _take_socket(self, tag: int) -> socket.socket:
        """The main process sends a socket before it mentions its tag, so the socket is
        here.
        """
        self._handover.receive()
        return self._sockets.pop(tag)

    def _rest_server(self, setup: FrontEndSettings) -> AsgiServer:
        registry = self._registry
        relay = functools.partial(self._relay.forward, Port.REST)
        inference: ASGIApp = InferenceApp(self._context, setup.compress_replies)
        if setup.cors is not None:
            inference = CORSMiddleware(inference, **setup.cors)
        local_app = DispatchMiddleware(
            self._context, inference, relay, setup.cors is not None
        )
        self._dispatcher = local_app

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            route = scope["method"] == "POST" and match(scope["path"], setup.root_path)
            if not (route and registry.is_current()):
                is_local = False
            elif route.is_for_task:
                is_local = route.template not in registry.routes.taken
            else:
                is_local = registry.serves(route.name, route.version)
            return (local_app if is_local else relay)(scope, receive, send)

        app: Any = dispatch
        if setup.access_log:
            from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

            app = ProxyHeadersMiddleware(app, setup.trusted_proxies)
        tls = setup.certificate.for_rest() if setup.certificate else None
        return AsgiServer(
            app, root_path=setup.root_path, access_log=setup.access_log, tls=tls
        )

    def _grpc_server(self, setup: FrontEndSettings) -> AsgiServer:
        registry = self._registry
        relay = functools.partial(self._relay.forward, Port.GRPC)
        infer = ModelInfer(self._context)
        key = self._context.api_key

        def model_infer(message: Buffer, call: Call) -> Awaitable[bytes]:
            if registry.has_other_runtimes and self._is_for_another_runtime(message):
                return call.pass_on(relay, message)
            return infer.call(message, call)

        methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(model_infer)}
        interceptors = [AuthInterceptor(key)] if key else []
        local_app = GrpcApp(
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            lambda _: interceptors,
            setup.max_message_bytes,
            infer.report_refusal,
        )

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            is_local = scope["path"] == METHOD and registry.is_current()
            return (local_app if is_local else relay)(scope, receive, send)

        return AsgiServer(
            dispatch, tls=setup.certificate.for_grpc() if setup.certificate else None
        )

    def _is_for_another_runtime(self, message: Buffer) -> bool:
        try:
            return self._registry.handle_for(*GrpcCodec(None).open(message)) is None
        except RequestError:
            return False
