"""Checks the API key of each gRPC call."""

import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from ...core.errors import Unauthenticated
from ..auth import ApiKey
from ..steps import report_failure
from .status import CODES


class AuthInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, key: ApiKey) -> None:
        self._key = key

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        metadata = dict(details.invocation_metadata or ())
        try:
            self._key.check(metadata.get("authorization", "").encode(errors="replace"))
        except Unauthenticated as fault:
            identifier = metadata.get("x-request-id")
            error = report_failure(None, identifier, fault, time.monotonic())
        else:
            return await continuation(details)

        async def refuse(_: Any, context: Any) -> AsyncIterator[bytes]:
            yield await context.abort(CODES[error.status], str(error))

        # This kind of handler fits any method, and runs before a message is read.
        return grpc.stream_stream_rpc_method_handler(refuse)
