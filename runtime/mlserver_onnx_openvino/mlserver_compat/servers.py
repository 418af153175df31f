"""Puts our servers on MLServer's REST and gRPC ports, in fast or in stock mode.

Without our repository, MLServer has started its servers before any code of ours runs.
So we always take over from running servers. uvicorn keeps its listening socket, and
hands new connections to a class of our choice. The gRPC server is replaced, because
its handlers and limits are fixed once it exists.
"""

import asyncio
import importlib
from typing import TYPE_CHECKING, Any

import grpc
from mlserver import MLServer
from starlette.middleware.cors import CORSMiddleware

from np_gzip_core.limits import max_request_bytes

from ..config.server_settings import PREFIX, ServerSettings
from ..core.logs import logger
from ..transports.context import ServerContext
from ..transports.grpc.app import GrpcApp
from ..transports.http.dispatch import DispatchMiddleware
from ..transports.tls import Certificate
from .grpc_services import GrpcServices
from .patching import around
from .registry import ModelRegistry
from .startup import abort_start, binding, require_free_port
from .stock_http import TimedH11Protocol

if TYPE_CHECKING:
    from ..frontends.supervisor import FrontEnds

# How long the calls on MLServer's own gRPC server get to finish.
_HANDOVER_SECONDS = 60
# gRPC takes each of these to mean all addresses, of both IPv4 and IPv6.
_WILDCARDS = ("", "0.0.0.0", "::")


class Servers:
    def __init__(
        self,
        server: MLServer,
        context: ServerContext,
        models: ModelRegistry,
        dispatcher: DispatchMiddleware,
        options: ServerSettings,
    ) -> None:
        self._models = models
        self._dispatcher = dispatcher
        self._server = server
        self._context = context
        self._settings = server._settings
        self._is_fast = options.server == "fast" and self._can_be_fast()
        self._rest: Any = None
        # True if one of our models is loaded into a server that has clients already.
        uvicorn = getattr(server._rest_server, "_server", None)
        self.is_late = uvicorn is not None and uvicorn.started
        self.is_listening = False
        self._certificate: Certificate | None = None
        self._apply_switches(options, uvicorn)
        if not self.is_late:
            require_free_port(self._server, "http_port")
            if self._settings.metrics_endpoint:
                require_free_port(self._server, "metrics_port")
            if uvicorn is None:
                require_free_port(self._server, "grpc_port")

    async def take_over(self) -> None:
        """Call this when the tasks of MLServer's servers exist, or are about to."""
        holder = self._server._grpc_server
        while not hasattr(holder, "_server"):
            await asyncio.sleep(0)
        # uvicorn has put its own handlers over MLServer's by now, and with those it
        # would close its port at the signal, before the drain.
        self._server._add_signal_handlers()
        uvicorn = self._server._rest_server._server
        self._take_over_rest(uvicorn.config)
        while not uvicorn.started:
            await asyncio.sleep(0.001)
        if self._rest:
            self._rest.listeners += uvicorn.servers
        await self._take_over_metrics()
        stock = holder._server
        # gRPC shares its port with any process that asks, and each would get some of
        # the calls. We share it only when clients would notice a moment's gap.
        if not self.is_late:
            await stock.stop(0)
            require_free_port(self._server, "grpc_port")
        services = GrpcServices(self._server, self._context, self._models)
        start = self._start_fast_grpc if self._is_fast else self._start_stock_grpc
        holder._server = await start(services)
        self.is_listening = True
        mode = "fast" if self._is_fast else "stock"
        tls = ", with TLS" if self._certificate else ""
        logger.info("REST and gRPC are served in %s mode%s", mode, tls)
        await stock.stop(_HANDOVER_SECONDS)

    def start_frontends(self, options: ServerSettings) -> "FrontEnds | None":
        """Starts the other front ends, or returns None if there are to be none."""
        settings = self._settings
        count = options.frontend_count()
        if count > 1 and (settings.tracing_server or not self._is_fast):
            cause = "tracing is on" if self._is_fast else "the server is in stock mode"
            log = logger.warning if options.frontends else logger.info
            log("there is only one front end, as %s", cause)
            return None
        if count == 1:
            return None
        from ..frontends.messages import FrontEndSettings, Port
        from ..frontends.supervisor import FrontEnds

        rest = self._server._rest_server
        config = rest._server.config
        middleware = list[Any](rest._app.user_middleware)
        setup = FrontEndSettings(
            config.root_path,
            config.access_log,
            config.forwarded_allow_ips,
            settings.gzip_enabled,
            next((m.kwargs for m in middleware if m.cls is CORSMiddleware), None),
            self._longest_message(),
            self._certificate,
        )
        servers = {Port.REST: self._rest, Port.GRPC: self._server._grpc_server._server}
        addresses = self._models.addresses
        is_taken = self._dispatcher.is_taken
        frontends = FrontEnds(
            count,
            bool(options.frontends),
            setup,
            self._context,
            servers,
            addresses,
            is_taken,
        )
        self._models.on_change = frontends.on_change
        return frontends

    async def stop_grpc(self, grace: float) -> None:
        await self._server._grpc_server._server.stop(grace)

    async def stop_rest(self, grace: float) -> None:
        """uvicorn closes its own connections, when MLServer stops it."""
        if self._rest:
            await self._rest.stop(grace)

    def _apply_switches(self, options: ServerSettings, uvicorn: Any) -> None:
        """A port that is open already has served callers without them."""
        switches = {
            "API_KEY": options.api_key,
            "TLS_CERT": options.tls_cert,
            "MODEL_CONTROL": options.model_control is False,
        }
        lifespan = getattr(uvicorn, "lifespan", None)
        is_open = self.is_late or (lifespan and lifespan.startup_event.is_set())
        if is_open and (name := next(filter(switches.get, switches), None)):
            abort_start(
                self._server,
                f"{PREFIX}{name} cannot be honoured, as the ports were open before "
                "this runtime was loaded. Use its VersionedRepository",
            )
        if options.api_key and self._settings.kafka_enabled:
            abort_start(
                self._server,
                f"{PREFIX}API_KEY cannot be honoured while kafka_enabled is set",
            )
        if not (options.tls_cert and options.tls_key):
            return
        try:
            self._certificate = Certificate(options.tls_cert, options.tls_key)
        except ValueError as error:
            abort_start(self._server, str(error))
        tls = self._certificate.for_rest(has_http2=self._is_fast)

        def with_tls(config: Any) -> Any:
            if not config.loaded:
                config.load()
            config.ssl = tls
            return config

        if uvicorn:
            with_tls(uvicorn.config)
        around(self._server._rest_server, "_get_config")(lambda get: with_tls(get()))

    def _can_be_fast(self) -> bool:
        settings = self._settings
        if (
            settings._custom_rest_server_settings
            or settings._custom_grpc_server_settings
        ):
            logger.warning("using stock mode, for the custom uvicorn or gRPC settings")
            return False
        try:
            importlib.import_module("..transports.server.server", __package__)
        except ImportError as error:
            logger.warning("using stock mode, as the fast server is missing: %s", error)
            return False
        return True

    def _take_over_rest(self, config: Any) -> None:
        if not self._is_fast:
            # MLServer runs h11 by itself. Given httptools, uvicorn would use
            # that, and drop the body of a request with an Upgrade header.
            config.http_protocol_class = TimedH11Protocol
            return
        from ..transports.server.server import AsgiServer

        app = config.loaded_app
        if not (self.is_late or config.access_log or self._settings.tracing_server):
            # Only logs and traces need what uvicorn and FastAPI add to a request, such
            # as the client's address behind a proxy. So inference can go around them.
            fastapi = self._server._rest_server._app
            dispatcher = self._dispatcher
            fastapi.middleware_stack = dispatcher.fallback
            dispatcher.fallback = app
            app = dispatcher
        self._rest = AsgiServer(
            app,
            root_path=config.root_path,
            access_log=config.access_log,
            tls=config.ssl,
        )
        config.http_protocol_class = lambda **_: self._rest.new_connection()

    async def _take_over_metrics(self) -> None:
        """Idle connections there would use up the same file descriptors."""
        if holder := self._server._metrics_server:
            while not holder._server.started:
                await asyncio.sleep(0.001)
            holder._server.config.http_protocol_class = TimedH11Protocol

    async def _start_fast_grpc(self, services: GrpcServices) -> Any:
        from ..transports.server.server import AsgiServer

        settings = self._settings
        longest = self._longest_message()
        refused = services.infer.report_refusal
        app = GrpcApp(services.handlers, services.interceptors_for, longest, refused)
        tls = self._certificate.for_grpc() if self._certificate else None
        server = AsgiServer(app, tls=tls)
        host = settings.host.strip("[]")
        with binding(self._server, "grpc_port"):
            await server.listen(
                None if host in _WILDCARDS else host, settings.grpc_port, self.is_late
            )
        return server

    def _longest_message(self) -> int | None:
        """To gRPC, a negative length means that there is no limit."""
        return max(self._settings.grpc_max_message_length or 0, 0) or None

    async def _start_stock_grpc(self, services: GrpcServices) -> Any:
        # Above our size limit, so that most refusals are ours, which name the setting.
        longest = min(max(2 * max_request_bytes(), 32 << 20), 2**31 - 1)
        options = {
            "grpc.max_receive_message_length": longest,
            "grpc.so_reuseport": int(self.is_late),
            **dict(self._server._grpc_server._get_options()),
        }
        server = grpc.aio.server(
            handlers=services.handlers,
            interceptors=[services],
            options=list(options.items()),
        )
        address = f"{self._settings.host}:{self._settings.grpc_port}"
        with binding(self._server, "grpc_port"):
            try:
                if self._certificate:
                    server.add_secure_port(
                        address, self._certificate.grpc_credentials()
                    )
                else:
                    server.add_insecure_port(address)
            except RuntimeError as error:
                raise OSError(None, str(error)) from None
        await server.start()
        return server
