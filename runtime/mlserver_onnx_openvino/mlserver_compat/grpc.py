"""Swaps MLServer's gRPC server for one with our handler, on the same port.

A server's handlers and message limits are fixed once it exists, and without our
repository it exists before any code of ours runs.
"""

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

from ..transports.grpc import CODES, SERVICE, Servicer, longest_message
from ..transports.site import Site

_HANDOVER_SECONDS = 60
_INFER = f"/{SERVICE}/ModelInfer"


async def replace_grpc_server(server: MLServer, site: Site) -> None:
    holder, settings = server._grpc_server, site.settings
    STATUS_CODE_MAPPING.update(CODES)
    options = {"grpc.max_receive_message_length": longest_message()}
    kinds = LoggingInterceptor | PromServerInterceptor
    replaced = [each for each in holder._interceptors if isinstance(each, kinds)]
    tracing = [each for each in holder._interceptors if each not in replaced]
    ours = grpc.aio.server(
        interceptors=[_OtherMethods(replaced), *tracing],
        options=list((options | dict(holder._get_options())).items()),
    )
    servicer = Servicer(server._data_plane, server._model_repository_handlers)
    servicer.site = site
    # Of two handlers for a method, the first wins.
    ours.add_generic_rpc_handlers([servicer.infer_handler()])
    add_GRPCInferenceServiceServicer_to_server(servicer, _GenericOnly(ours))
    add_ModelRepositoryServiceServicer_to_server(
        holder._model_repository_servicer, ours
    )
    # gRPC shares ports, so one of the two servers is always listening.
    ours.add_insecure_port(f"{settings.host}:{settings.grpc_port}")
    await ours.start()
    theirs, holder._server = holder._server, ours
    await theirs.stop(_HANDOVER_SECONDS)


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
        if details.method != _INFER:
            for interceptor in reversed(self._interceptors):
                continuation = functools.partial(
                    interceptor.intercept_service, continuation
                )
        return await continuation(details)
