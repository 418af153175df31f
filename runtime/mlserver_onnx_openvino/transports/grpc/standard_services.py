"""gRPC's standard services: health checking and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..context import ServerContext
from .status import status_details

HEALTH = "grpc.health.v1.Health"
# The two versions have the same messages, under different names.
_REFLECTION = [f"grpc.reflection.{v}.ServerReflection" for v in ("v1alpha", "v1")]
_WATCH_INTERVAL_SECONDS = 0.1
_Status = health_pb2.HealthCheckResponse


def standard_services(
    context: ServerContext,
    services: Sequence[str],
    is_ready: Callable[[], Awaitable[bool]],
) -> list[grpc.GenericRpcHandler]:
    """`services` are the full names of the server's other services."""
    health = _Health(context, services, is_ready)
    formats = health_pb2.HealthCheckRequest.FromString, _Status.SerializeToString
    checks = {
        "Check": grpc.unary_unary_rpc_method_handler(health.check, *formats),
        "Watch": grpc.unary_stream_rpc_method_handler(health.watch, *formats),
    }
    # Only v1alpha is listed, because the library has no descriptor of v1.
    listed = [*services, HEALTH, _REFLECTION[0]]
    reflect = grpc.stream_stream_rpc_method_handler(
        reflection.aio.ReflectionServicer(listed).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return [
        grpc.method_handlers_generic_handler(HEALTH, checks),
        *(
            grpc.method_handlers_generic_handler(
                name, {"ServerReflectionInfo": reflect}
            )
            for name in _REFLECTION
        ),
    ]


class _Health:
    """Reports the server, whose name is empty, and each service as serving when it is
    ready.
    """

    def __init__(
        self,
        context: ServerContext,
        services: Sequence[str],
        is_ready: Callable[[], Awaitable[bool]],
    ) -> None:
        self._context = context
        self._names = {"", *services}
        self._is_ready = is_ready

    async def check(self, request: Any, call: Any) -> Any:
        status = await self._status(request.service)
        if status == _Status.SERVICE_UNKNOWN:
            details = status_details(f"there is no service {request.service!r}")
            await call.abort(grpc.StatusCode.NOT_FOUND, details)
        return _Status(status=status)

    async def watch(self, request: Any, call: Any) -> AsyncIterator[Any]:
        """Sends the status, and then each change. It ends when a drain begins."""
        last = None
        while True:
            is_draining = self._context.draining
            status = await self._status(request.service)
            if status != last:
                last = status
                yield _Status(status=status)
            if is_draining:
                await call.abort(
                    grpc.StatusCode.UNAVAILABLE, "the server is shutting down"
                )
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)

    async def _status(self, service: str) -> Any:
        if service not in self._names:
            return _Status.SERVICE_UNKNOWN
        return _Status.SERVING if await self._is_ready() else _Status.NOT_SERVING
