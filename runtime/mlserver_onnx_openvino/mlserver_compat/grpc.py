"""Swaps MLServer's gRPC server for one with our handler, on the same port.

A server's handlers and message limits are fixed once it exists, and without our
repository it exists before any code of ours runs.
"""

import functools
from typing import Any

import grpc
from mlserver import MLServer
from mlserver.errors import ModelNotFound
from mlserver.grpc.dataplane_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from mlserver.grpc.interceptors import LoggingInterceptor, PromServerInterceptor
from mlserver.grpc.model_repository_pb2_grpc import (
    add_ModelRepositoryServiceServicer_to_server,
)
from mlserver.grpc.servicers import InferenceServicer
from mlserver.grpc.utils import STATUS_CODE_MAPPING

from np_gzip_core.limits import max_request_bytes

from ..transports.context import ServerContext
from ..transports.grpc.inference import METHOD, SERVICE, ModelInfer
from ..transports.grpc.status import CODES, status_details

_HANDOVER_SECONDS = 60


async def replace_grpc_server(server: MLServer, context: ServerContext) -> None:
    holder, settings = server._grpc_server, server._settings
    STATUS_CODE_MAPPING.update(CODES)
    options = {
        "grpc.max_receive_message_length": min(
            max(2 * max_request_bytes(), 32 << 20), 2**31 - 1
        )
    }
    kinds = LoggingInterceptor | PromServerInterceptor
    replaced = [each for each in holder._interceptors if isinstance(each, kinds)]
    tracing = [each for each in holder._interceptors if each not in replaced]
    ours = grpc.aio.server(
        interceptors=[_OtherMethods(replaced), *tracing],
        options=list((options | dict(holder._get_options())).items()),
    )
    servicer = _Servicer(server._data_plane, server._model_repository_handlers)
    infer = grpc.unary_unary_rpc_method_handler(
        ModelInfer(context, servicer.ModelInfer).call
    )
    # Of two handlers for a method, the first wins.
    ours.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE, {"ModelInfer": infer})]
    )
    add_GRPCInferenceServiceServicer_to_server(servicer, _GenericOnly(ours))
    add_ModelRepositoryServiceServicer_to_server(
        holder._model_repository_servicer, ours
    )
    # gRPC shares ports, so one of the two servers is always listening.
    ours.add_insecure_port(f"{settings.host}:{settings.grpc_port}")
    await ours.start()
    theirs, holder._server = holder._server, ours
    await theirs.stop(_HANDOVER_SECONDS)


class _Servicer(InferenceServicer):
    async def ModelReady(self, request: Any, context: Any) -> Any:
        """The original lets this error escape, and the client sees UNKNOWN."""
        try:
            return await super().ModelReady(request, context)
        except ModelNotFound as error:
            await context.abort(CODES[404], status_details(str(error)))


class _GenericOnly:
    """Registered handlers would outrank our generic one."""

    def __init__(self, server: Any) -> None:
        self.add_generic_rpc_handlers = server.add_generic_rpc_handlers

    def add_registered_method_handlers(self, *_: Any) -> None:
        pass


class _OtherMethods(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """MLServer's access log and metrics, for all but ModelInfer.

    Our handler logs that with the request's id, and counts it at less cost.
    """

    def __init__(self, interceptors: list[Any]) -> None:
        self._interceptors = interceptors

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        if details.method != METHOD:
            for interceptor in reversed(self._interceptors):
                continuation = functools.partial(
                    interceptor.intercept_service, continuation
                )
        return await continuation(details)
