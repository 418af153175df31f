"""The steps of a request that every transport shares: decode, infer, encode, report."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator

from ..core.errors import Overloaded, RequestError, as_request_error
from ..core.logs import logger, printable, request_id
from ..core.messages import InferRequest, InferResult
from ..protocols.codec import INLINE_BYTES, Encoded, MessageCodec, NeedsThread
from ..serving.admission import Permit
from ..serving.handle import ModelHandle
from ..serving.metrics import metrics
from .log_limiter import log_limiter

# A string costs about this many times more to encode than the size of its pointer
# suggests.
_TEXT_FACTOR = 32
# Log lines have this in place of a handle's label, if the request reached no model.
NO_MODEL = "model=-"


async def respond(
    handle: ModelHandle,
    codec: MessageCodec[Encoded],
    permit: Permit,
    deadline: float = math.inf,
) -> Encoded:
    """Decodes, runs and encodes a request.

    `deadline` is the time on `time.monotonic` at which the caller stops waiting.
    """
    deadline = min(deadline, time.monotonic() + handle.timeout)
    request = _decode_inline(handle, codec, deadline) or await handle.threads.start_by(
        deadline, _decode, handle, codec, deadline, False
    )
    # From here on, every log line of this task carries the request's id.
    request_id.set(request.id)
    result = await handle.infer(request, permit)
    if codec.encodes_inline and _is_small(result):
        encoded = _encode(handle, codec, result)
    else:
        permit.charge(_size_of(result))
        encoded = await handle.threads.run(_encode, handle, codec, result)
    handle.report_success(result, permit)
    return encoded


async def respond_in_parts(
    handle: ModelHandle, codec: MessageCodec[Encoded], permit: Permit
) -> AsyncGenerator[Encoded, None]:
    """Works like `respond`, but yields each part of a stream."""
    deadline = time.monotonic() + handle.timeout
    part = None
    request = _decode_inline(handle, codec, deadline) or await handle.threads.start_by(
        deadline, _decode, handle, codec, deadline, False
    )
    request_id.set(request.id)
    async with contextlib.aclosing(handle.stream(request, permit)) as parts:
        async for part in parts:
            if codec.encodes_inline and _is_small(part):
                yield _encode(handle, codec, part)
            else:
                yield await handle.threads.run(_encode, handle, codec, part)
    if part:
        handle.report_success(part, permit)


def report_failure(
    handle: ModelHandle | None,
    identifier: str | None,
    fault: Exception,
    started: float,
    place: str = NO_MODEL,
) -> RequestError:
    """Count and log a failed request, and return the error that its caller gets.

    `handle` is None if the request reached no model. The log then names `place`.
    """
    error = as_request_error(fault)
    if handle:
        handle.metrics.add_failure(error.reason, time.monotonic() - started)
    else:
        metrics().unrouted_refusals[error.reason] += 1
    if not log_limiter.deserves_line(handle.label if handle else NO_MODEL, error):
        return error
    if handle:
        took = (time.monotonic() - started) * 1000
        summary = f"{handle.label} status={error.status} total={took:.1f}ms"
    else:
        summary = f"{place} status={error.status}"
    lines = [f"{summary} error={error.message}", *error.trace.splitlines()]
    log = logger.error if error.status == 500 else logger.warning
    token = request_id.set(identifier)
    log("%s", "\n".join(map(printable, lines)))
    request_id.reset(token)
    return error


async def delay_refusal(handle: ModelHandle | None, error: RequestError) -> None:
    """Slow down a storm of 429s, from clients that retry without backing off."""
    is_overloaded = isinstance(error, Overloaded)
    if handle and is_overloaded and (delay := handle.admission.refusal_delay()):
        await asyncio.sleep(delay)


def _decode_inline(
    handle: ModelHandle, codec: MessageCodec[Encoded], deadline: float
) -> InferRequest | None:
    """Returns None if decoding is too much work for the event loop."""
    try:
        return _decode(handle, codec, deadline, True) if codec.is_small else None
    except NeedsThread:
        return None


def _decode(
    handle: ModelHandle, codec: MessageCodec[Encoded], deadline: float, inline: bool
) -> InferRequest:
    started = time.monotonic()
    request = codec.decode(handle.interface, deadline, inline)
    request.caller = codec.caller
    handle.metrics.decode.observe(time.monotonic() - started)
    return request


def _encode(
    handle: ModelHandle, codec: MessageCodec[Encoded], result: InferResult
) -> Encoded:
    started = time.monotonic()
    encoded = codec.encode(handle.interface, result)
    handle.metrics.encode.observe(time.monotonic() - started)
    return encoded


def _size_of(result: InferResult) -> int:
    size = result.reply.estimated_bytes() if result.reply else 0
    for array in result.outputs.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += sum(map(len, array.flat))
    return size


def _is_small(result: InferResult) -> bool:
    size = result.reply.estimated_bytes() if result.reply else 0
    for array in result.outputs.values():
        if not array.dtype.hasobject:
            size += array.nbytes
        elif (size := size + array.nbytes * _TEXT_FACTOR) <= INLINE_BYTES:
            size += sum(map(len, array.flat))
    return size <= INLINE_BYTES
