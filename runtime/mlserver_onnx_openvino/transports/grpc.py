"""gRPC's ModelInfer, from the message's bytes on."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import grpc
from mlserver.errors import ModelNotFound
from mlserver.grpc.servicers import InferenceServicer

from np_gzip_core.limits import max_request_bytes, over_limit

from ..core.errors import RequestError, TooLarge, Unavailable
from ..core.messages import ModelInfo
from ..protocols import v2_grpc as wire
from ..protocols.v2_request import INLINE_BYTES, given_id
from ..protocols.v2_response import V2Response
from ..serving.admission import Permit
from .exchange import Exchange, header_safe
from .site import ID_HEADERS, Events, Site

SERVICE = "inference.GRPCInferenceService"
CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
_ID_KEYS = [key.decode() for key in ID_HEADERS]


def longest_message() -> int:
    """Past the limit, so that most refusals are ours, which name the setting."""
    return min(max(2 * max_request_bytes(), 32 << 20), 2**31 - 1)


class Servicer(InferenceServicer):
    site: Site

    def infer_handler(self) -> Any:
        """Without (de)serialisers, gRPC hands over bytes and takes bytes."""
        method = grpc.unary_unary_rpc_method_handler(self._infer)
        return grpc.method_handlers_generic_handler(SERVICE, {"ModelInfer": method})

    async def ModelReady(self, request: Any, context: Any) -> Any:
        try:
            return await super().ModelReady(request, context)
        except ModelNotFound as error:
            await context.abort(CODES[404], str(error)[:500])

    async def _infer(self, message: bytes, context: Any) -> bytes:
        started, code = time.monotonic(), grpc.StatusCode.CANCELLED
        try:
            reply = await self._answer(message, context)
            code = grpc.StatusCode.OK
        except grpc.aio.AbortError:
            code = context.code()
            raise
        finally:
            self.site.books.grpc(code.name, time.monotonic() - started)
        return reply

    async def _answer(self, message: bytes, context: Any) -> bytes:
        site, exchange = self.site, _GrpcExchange(context)
        try:
            try:
                name, version = exchange.open(message)
                if site.draining:
                    raise Unavailable("the server is shutting down")
            except RequestError as error:
                raise await site.refuse(exchange, error) from None
            if site.is_foreign(name, version):
                response = await self.ModelInfer(wire.parse(message), context)
                return bytes(response.SerializeToString())
            reply, events = await site.answer(name, version, exchange)
        except RequestError as error:
            trailers = (("x-request-id", header_safe(exchange.id)),)
            # The text travels in a header, of which clients take 8 KB.
            details = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
            await context.abort(CODES[error.status], details, trailers)
            raise
        identifier = header_safe(exchange.id)
        context.set_trailing_metadata(
            (*_as_text(events), *[(key, identifier) for key in _ID_KEYS])
        )
        return reply


@functools.lru_cache(256)
def _as_text(events: Events) -> list[tuple[str, str]]:
    return [(key.decode(), value.decode()) for key, value in events]


class _GrpcExchange(Exchange[bytes]):
    def __init__(self, context: Any) -> None:
        metadata = context.invocation_metadata()
        super().__init__(next((v for k, v in metadata if k == "x-request-id"), None))
        if (remaining := context.time_remaining()) is not None:
            self.deadline = time.monotonic() + remaining

    def open(self, message: bytes) -> tuple[str, str]:
        """Read as far as the model's name and version."""
        self._size = len(message)
        self._head, self._raws = wire.split_raw(message)
        # A large message of typed contents is parsed in full later, in a thread.
        is_small = len(self._head) <= INLINE_BYTES
        request = wire.parse(self._head if is_small else wire.envelope(self._head))
        self._request = request if is_small else None
        parameters = None if request.id else wire.read_parameters(request.parameters)
        self.id = given_id({"id": request.id, "parameters": parameters}) or self.id
        if self._size > max_request_bytes():
            raise TooLarge(over_limit("the request's message"))
        return request.model_name, request.model_version

    async def receive(self, ticket: Permit) -> bool:
        ticket.charge(self._size)
        return self._request is not None

    def read(self, model: ModelInfo, inline: bool) -> Mapping[str, Any]:
        request = wire.parse(self._head) if self._request is None else self._request
        self._reply_raw = bool(self._raws or request.raw_input_contents)
        return wire.to_v2(request, self._raws)

    def write(self, reply: V2Response) -> bytes:
        return wire.write_reply(reply, self._reply_raw)
