"""A request's way to a model and back: admit, decode, run, encode, account."""

import asyncio
import logging
import time
from typing import Any

from ..core.errors import Abandoned, Overloaded, RequestError, as_request_error
from ..core.logs import logger, request_id
from ..core.messages import Backend, InferRequest, InferResult
from ..core.resources import available_cpus
from ..core.settings import ModelOptions
from ..core.tensors import Tensors
from ..protocols.v2_request import (
    INLINE_BYTES,
    ContentTypes,
    NeedsThread,
    V2Request,
    flag,
    read_request,
)
from ..protocols.v2_response import (
    RequestedOutput,
    V2Response,
    read_requested_outputs,
    select_outputs,
)
from ..serving.admission import AdmissionController
from ..serving.metrics import metrics
from ..serving.threads import WorkerThreads
from .exchange import Exchange, Payload

_MOST_HELPERS = 4
# Text costs about this much more to encode than an array's view of it suggests.
_TEXT_FACTOR = 32
# Beyond its `timeout`, how long a retired version waits for its last requests.
_RETIREMENT_SECONDS = 60


class Endpoint:
    def __init__(
        self,
        name: str,
        version: str | None,
        backend: Backend,
        options: ModelOptions,
        content_types: ContentTypes,
    ) -> None:
        self._name, self._version, self._backend = name, version, backend
        self._options, self._content_types = options, content_types
        self.info = backend.info
        self.placement = self.info.placement
        self._subject = f"model={name!r} version={version or '-'}"
        self._log_all = options.log_requests or logger.isEnabledFor(logging.DEBUG)
        self._gate = AdmissionController(options.max_queue, self.info.instances)
        self._helpers = WorkerThreads(min(available_cpus(), _MOST_HELPERS))
        self._usual_wishes = self._wishes(V2Request({}, {}, [], 0), raw=False)
        self._metrics = metrics().of(name, version)
        self._metrics.placed(self.placement)

    async def answer(self, exchange: Exchange[Payload]) -> Payload:
        """Raises only `RequestError`, and only after logging it."""
        started, token = time.monotonic(), request_id.set(exchange.id)
        try:
            return await self._serve(exchange, started)
        except asyncio.CancelledError:
            gone = Abandoned(
                "the caller hung up or fell silent, or its deadline passed"
            )
            self._report(exchange, gone, started)
            raise
        except Exception as fault:
            error = as_request_error(fault)
        finally:
            request_id.reset(token)
        await exchange.find_id()
        self._report(exchange, error, started)
        if isinstance(error, Overloaded) and (
            pause := self._gate.pause_before_refusal()
        ):
            await asyncio.sleep(pause)
        # A copy, because this frame and an error that it holds would form a cycle.
        raise error.rebuilt(error.message)

    async def retire(self) -> None:
        """Wait for the requests that were admitted."""
        await self._gate.emptied(self._options.timeout + _RETIREMENT_SECONDS)
        self._helpers.close()

    async def _serve(self, exchange: Exchange[Payload], started: float) -> Payload:
        ticket = self._gate.enter()
        self._metrics.in_flight += 1
        try:
            inline = await exchange.receive(ticket)
            deadline = min(time.monotonic() + self._options.timeout, exchange.deadline)
            try:
                decoded = self._read(exchange, True) if inline else None
            except NeedsThread:
                decoded = None
            request, requested, raw = decoded or await self._helpers.start_by(
                deadline, self._read, exchange, False
            )
            request_id.set(exchange.id)
            ticket.charge(exchange.inflated + request.decoded_bytes)
            result = await self._backend.run(
                InferRequest(
                    exchange.id, request.inputs, request.parameters, raw, deadline
                )
            )
            if _is_quick_to_write(result.outputs):
                payload = self._encode(exchange, requested, result)
            else:
                payload = await self._helpers.run(
                    self._encode, exchange, requested, result
                )
        finally:
            ticket.release()
            self._metrics.in_flight -= 1
        self._account(result, started)
        return payload

    def _report(
        self, exchange: Exchange[Any], error: RequestError, started: float
    ) -> None:
        self._metrics.refusals[error.reason] += 1
        exchange.log_failure(self._subject, error, _took(started))

    def _read(
        self, exchange: Exchange[Any], inline: bool
    ) -> tuple[V2Request, list[RequestedOutput], bool]:
        started = time.monotonic()
        message = exchange.read(self.info, inline)
        request = read_request(message, self._content_types, inline)
        raw = exchange.raw or flag(request.parameters, "raw")
        if request.outputs or request.parameters or raw:
            requested = self._wishes(request, raw)
        else:
            requested = self._usual_wishes
        self._metrics.decode.observe(time.monotonic() - started)
        return request, requested, raw

    def _wishes(self, request: V2Request, raw: bool) -> list[RequestedOutput]:
        signature = self.info.signature_for(raw)
        return read_requested_outputs(
            request, signature, self._content_types, self._name
        )

    def _encode(
        self,
        exchange: Exchange[Payload],
        requested: list[RequestedOutput],
        result: InferResult,
    ) -> Payload:
        started = time.monotonic()
        outputs = select_outputs(requested, result.outputs, self.info.labels)
        payload = exchange.write(
            V2Response(self._name, self._version, exchange.id, outputs)
        )
        self._metrics.encode.observe(time.monotonic() - started)
        return payload

    def _account(self, result: InferResult, started: float) -> None:
        series = self._metrics
        series.queue.observe(result.queued_seconds)
        series.inference.observe(result.run_seconds)
        if result.batch_rows:
            series.batch.observe(result.batch_rows)
        if result.diverted:
            series.fallbacks["request"] += 1
        if result.placement.fallback_reason and not self.placement.fallback_reason:
            self.placement = result.placement
            series.placed(result.placement)
        if self._log_all:
            logger.info(
                "%s status=200 queued=%.1fms run=%.1fms%s",
                self._subject,
                result.queued_seconds * 1000,
                result.run_seconds * 1000,
                _took(started),
            )


def _took(started: float) -> str:
    return f" total={(time.monotonic() - started) * 1000:.1f}ms"


def _is_quick_to_write(outputs: Tensors) -> bool:
    size = 0
    for array in outputs.values():
        size += array.nbytes * (_TEXT_FACTOR if array.dtype.hasobject else 1)
        if array.dtype.hasobject and size <= INLINE_BYTES:
            size += sum(map(len, array.flat))
    return size <= INLINE_BYTES
