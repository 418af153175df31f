"""The life of a further front end, and what the supervisor can ask of it."""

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
from ..serving.metrics import Increase, metrics
from ..serving.tallies import Fixed, Table, Tally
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
from .messages import Port, Report, Setup
from .mirror import Mirror
from .relay import Relay


async def serve(end: socket.socket, handover: Handover) -> None:
    """Never returns. The supervisor kills this process when it has no use for it."""
    supervisor = FrontEnd(handover).supervisor
    loop = asyncio.get_running_loop()
    tell = functools.partial(loop.call_soon_threadsafe, supervisor.notify, "log")
    logging.root.addHandler(handler := RelayHandler(tell))
    handler.addFilter(lambda _: not is_copying.get())
    await supervisor.open(end)
    await supervisor.closed.wait()
    os._exit(1)


class _RequestTimes:
    """The `ServerMetrics` of a front end, which only keeps them for its next report."""

    def __init__(self) -> None:
        self.rest_in_progress = 0
        self.times = defaultdict[RequestKey, list[float]](list)

    def record(self, key: RequestKey, *seconds: float) -> None:
        self.times[key] += seconds


class FrontEnd:
    """The supervisor calls its public methods, and `start` first."""

    def __init__(self, handover: Handover) -> None:
        self.supervisor = Peer(self)
        self._handover = handover
        self._relay = Relay(self.supervisor)
        self._times = _RequestTimes()
        self.receive = self._relay.receive
        self.send = self._relay.send
        self._servers: dict[int, AsgiServer] = {}
        # Those of links, until they are taken.
        self._sockets: dict[int, socket.socket] = {}

    async def start(self, setup: Setup, table: tuple[int, int, int], tag: int) -> None:
        """`tag` is that of the link to the supervisor's models."""
        Table.inherited = Table(*table)
        self._handover.listen(self._on_socket)
        await (link := ModelClient()).join(self._take_socket(tag))
        self._mirror = mirror = Mirror(
            Connections(self.supervisor, link, self._take_socket)
        )
        self.update = mirror.update
        self.note_fallback = mirror.note_fallback
        self._context = ServerContext(mirror, self._times, mirror.event_headers)
        if key := server_settings().api_key:
            self._context.api_key = ApiKey(key.get_secret_value())
        self._servers = {
            Port.REST: self._rest_server(setup),
            Port.GRPC: self._grpc_server(setup),
        }
        tune_process()

    def report(self, released: dict[int, Increase] | None = None) -> Report:
        Tally(Fixed.REST_REQUESTS).set(self._times.rest_in_progress)
        refusals = metrics().unrouted_refusals
        times = self._times.times
        versions = self._mirror.take_increases() | (released or {})
        report = Report(versions, +refusals, dict(times))
        refusals.clear()
        times.clear()
        return report

    async def release(self, number: int) -> Report:
        return self.report(await self._mirror.release(number))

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
        """The supervisor sends a socket before it names it."""
        self._handover.receive()
        return self._sockets.pop(tag)

    def _rest_server(self, setup: Setup) -> AsgiServer:
        mirror = self._mirror
        relay = functools.partial(self._relay.forward, Port.REST)
        inference: ASGIApp = InferenceApp(self._context, setup.compress_replies)
        if setup.cors is not None:
            inference = CORSMiddleware(inference, **setup.cors)
        own = self._dispatcher = DispatchMiddleware(
            self._context, inference, relay, setup.cors is not None
        )

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            route = scope["method"] == "POST" and match(scope["path"], setup.root_path)
            if (
                route
                and mirror.is_current()
                and (
                    mirror.serves(route.name, route.version)
                    or (route.is_openai and route.template not in mirror.routes.taken)
                )
            ):
                return own(scope, receive, send)
            return relay(scope, receive, send)

        app: Any = dispatch
        if setup.access_log:
            from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

            app = ProxyHeadersMiddleware(app, setup.trusted_proxies)
        tls = setup.certificate.for_rest() if setup.certificate else None
        return AsgiServer(
            app, root_path=setup.root_path, access_log=setup.access_log, tls=tls
        )

    def _grpc_server(self, setup: Setup) -> AsgiServer:
        mirror = self._mirror
        relay = functools.partial(self._relay.forward, Port.GRPC)
        infer = ModelInfer(self._context)
        key = self._context.api_key

        def model_infer(message: Buffer, call: Call) -> Awaitable[bytes]:
            if mirror.has_other_runtimes and self._is_for_another_runtime(message):
                return call.pass_on(relay, message)
            return infer.call(message, call)

        methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(model_infer)}
        interceptors = [AuthInterceptor(key)] if key else []
        own = GrpcApp(
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            lambda _: interceptors,
            setup.max_message_bytes,
            infer.report_refusal,
        )

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            is_own = scope["path"] == METHOD and mirror.is_current()
            return (own if is_own else relay)(scope, receive, send)

        return AsgiServer(
            dispatch, tls=setup.certificate.for_grpc() if setup.certificate else None
        )

    def _is_for_another_runtime(self, message: Buffer) -> bool:
        try:
            return self._mirror.handle_for(*GrpcCodec(None).open(message)) is None
        except RequestError:
            return False
