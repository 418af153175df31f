"""The gRPC services and interceptors of a server: MLServer's, with ours laid over."""

import functools
from typing import Any

import grpc
from mlserver import MLServer
from mlserver.grpc.dataplane_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from mlserver.grpc.interceptors import LoggingInterceptor, PromServerInterceptor
from mlserver.grpc.model_repository_pb2_grpc import (
    add_ModelRepositoryServiceServicer_to_server,
)
from mlserver.grpc.utils import STATUS_CODE_MAPPING

from ..transports.auth import is_open_method
from ..transports.context import ServerContext
from ..transports.grpc.app import intercept
from ..transports.grpc.auth import AuthInterceptor
from ..transports.grpc.inference import METHOD, SERVICE, ModelInfer
from ..transports.grpc.standard_services import standard_services
from ..transports.grpc.status import CODES
from ..transports.grpc.streams import ModelStreamInfer
from .other_runtimes import ask_other
from .registry import ModelRegistry
from .triton_grpc import Servicer

_REPOSITORY_SERVICE = "inference.model_repository.ModelRepositoryService"


class GrpcServices(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """`handlers` suit both servers. For grpcio's, this is also the one interceptor."""

    def __init__(
        self, server: MLServer, context: ServerContext, models: ModelRegistry
    ) -> None:
        STATUS_CODE_MAPPING.update(CODES)
        stock = server._grpc_server
        servicer = Servicer(
            server._data_plane, server._model_repository_handlers, models
        )
        self.infer = ModelInfer(context, servicer.ModelInfer)
        stream = ModelStreamInfer(
            context,
            servicer.ModelStreamInfer,
            functools.partial(ask_other, server._data_plane, models),
        )
        methods = servicer.added_methods() | {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self.infer.call),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(stream.call),
        }
        # Of two handlers for a method, the first wins.
        self.handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        add_GRPCInferenceServiceServicer_to_server(servicer, self)
        add_ModelRepositoryServiceServicer_to_server(
            stock._model_repository_servicer, self
        )
        self.handlers += standard_services(
            context, [SERVICE, _REPOSITORY_SERVICE], server._data_plane.ready
        )
        self._interceptors = stock._interceptors
        self._auth = [AuthInterceptor(context.api_key)] if context.api_key else []

    def interceptors_for(self, method: str) -> list[Any]:
        """Returns the API key's check, and MLServer's access log, metrics and tracing.

        Of MLServer's interceptors, ModelInfer gets only tracing, as it logs with the
        request's id and counts at less cost. Health checks and reflection get none,
        like the REST health routes.
        """
        stock = [] if method.startswith("/grpc.") else self._interceptors
        if method == METHOD:
            replaced = LoggingInterceptor | PromServerInterceptor
            stock = [i for i in stock if not isinstance(i, replaced)]
        return stock if is_open_method(method) else [*self._auth, *stock]

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        interceptors = self.interceptors_for(details.method)
        return await intercept(interceptors, continuation, details)

    # The generated `add_..._to_server` functions call these two.
    def add_generic_rpc_handlers(self, handlers: Any) -> None:
        self.handlers += handlers

    def add_registered_method_handlers(self, *_: Any) -> None:
        """These repeat the generic handlers, and would outrank our ModelInfer."""
