"""gRPC's ModelStreamInfer, whose replies differ between Triton and MLServer."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import Buffer

from ...config.model_info import ModelKind
from ...core.caller import current_caller
from ...core.errors import Abandoned, RequestError, TooLarge
from ...protocols.v2 import grpc as v2_grpc
from ...protocols.v2.triton_stream import StreamCodec, is_from_triton, wrap, wrap_error
from ...serving.handle import ModelHandle
from ..context import STREAMED, ServerContext
from ..headers import REQUEST_ID
from ..steps import report_failure, respond_in_parts
from .callers import grpc_caller
from .status import CODES

# With this metadata, a client can say which replies it reads: `triton` or `mlserver`.
_FORM = "x-stream-form"
# Past this many unanswered requests, a stream's next ones are left unread.
_MAX_IN_FLIGHT = 256
_DRAIN_POLL_SECONDS = 0.1

# The first is MLServer's own method. The second yields the responses of another
# runtime's model to one request.
StockStream = Callable[[AsyncIterator[Any], Any], AsyncIterator[Any]]
AskOther = Callable[[Any, Any], AsyncIterator[Any]]


class ModelStreamInfer:
    """The streaming method, without (de)serialisers.

    The first request shows the client's type.
    """

    def __init__(
        self, server: ServerContext, stock: StockStream, ask_other: AskOther
    ) -> None:
        self._server = server
        self._stock = stock
        self._ask_other = ask_other

    async def call(
        self, messages: AsyncIterator[Buffer], context: Any
    ) -> AsyncGenerator[bytes, None]:
        messages = aiter(messages)
        if (first := await anext(messages, None)) is None:
            return

        async def all_messages() -> AsyncIterator[Buffer]:
            yield first
            async for message in messages:
                yield message

        form = dict(context.invocation_metadata()).get(_FORM)
        try:
            if form == "triton" or (form != "mlserver" and is_from_triton(first)):
                stream = _TritonStream(self._server, self._ask_other, context)
                async with contextlib.aclosing(stream.run(all_messages())) as replies:
                    async for reply in replies:
                        yield reply
            else:
                current_caller.set(grpc_caller(context))
                requests = (v2_grpc.parse(each) async for each in all_messages())
                async for response in self._stock(requests, context):
                    yield response.SerializeToString()
        except RequestError as error:
            await context.abort(CODES[error.status], str(error))


class _TritonStream:
    """Runs a stream's requests side by side. An error fails only its own request.

    Replies keep the order of their requests, except that tokens go out at once.
    """

    def __init__(
        self, server: ServerContext, ask_other: AskOther, context: Any
    ) -> None:
        self._server = server
        self._ask_other = ask_other
        self._context = context
        self._given_id = dict(context.invocation_metadata()).get(REQUEST_ID.decode())
        # None ends the stream, and so does an exception.
        self._replies = asyncio.Queue[bytes | Exception | None](1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_MAX_IN_FLIGHT)
        # This is the task of the last request whose reply must keep its position in the
        # order.
        self._last: asyncio.Task[Any] | None = None

    async def run(self, messages: AsyncIterator[Buffer]) -> AsyncGenerator[bytes, None]:
        helpers = [
            asyncio.create_task(c) for c in (self._read(messages), self._watch())
        ]
        try:
            while isinstance(reply := await self._replies.get(), bytes):
                yield reply
            if reply:
                raise reply
        finally:
            for task in [*helpers, *self._tasks]:
                task.cancel()

    async def _read(self, messages: AsyncIterator[Buffer]) -> None:
        try:
            async for message in messages:
                await self._slots.acquire()
                task = asyncio.create_task(self._answer(message))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
                task.add_done_callback(lambda _: self._slots.release())
        except Exception as error:
            await self._end(error)
        else:
            await self._end(None)

    async def _watch(self) -> None:
        """An idle stream must not hold up the drain."""
        while True:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            try:
                self._server.refuse_if_draining()
            except RequestError as error:
                return await self._end(error)

    async def _end(self, error: Exception | None) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self._replies.put(error)

    async def _answer(self, message: Buffer) -> None:
        codec = StreamCodec(self._given_id)
        started = time.monotonic()
        handle = None
        before = self._last
        code = "CANCELLED"
        self._last = asyncio.current_task()
        try:
            name, version = codec.open(message)
            if len(message) > max_request_bytes():
                raise TooLarge(over_limit("the request's message"))
            self._server.refuse_if_draining()
            if handle := self._server.models.handle_for(name, version):
                if handle.kind is ModelKind.GENERATOR:
                    self._last = before
                    before = None
                await self._answer_ours(handle, codec, len(message), before)
            else:
                self._last = before
                before = None
                await self._answer_other(v2_grpc.parse(message))
            code = "OK"
        except asyncio.CancelledError:
            report_failure(handle, codec.id, Abandoned.by_caller(), started)
            raise
        except Exception as fault:
            error = report_failure(handle, codec.id, fault, started)
            await self._send(wrap_error(codec.id, error), before)
        finally:
            if handle:
                key = STREAMED, code, name, version
                self._server.metrics.record(key, time.monotonic() - started)

    async def _answer_ours(
        self,
        handle: ModelHandle,
        codec: StreamCodec,
        size: int,
        before: asyncio.Task[Any] | None,
    ) -> None:
        if handle.needs_caller:
            codec.caller = grpc_caller(self._context)
        with handle.acquire(size) as permit:
            parts = respond_in_parts(handle, codec, permit)
            async with contextlib.aclosing(parts):
                async for reply in parts:
                    if codec.is_final:
                        last = reply
                    else:
                        await self._send(reply, before)
            # While the reply waits for its turn and for the client, it is not in the
            # queue.
            permit.leave_queue(len(last))
            await self._send(last, before)

    async def _answer_other(self, request: Any) -> None:
        send = functools.partial(self._send, before=None)
        current_caller.set(grpc_caller(self._context))
        async for response, is_final in self._ask_other(request, self._context):
            await send(wrap(response.SerializeToString(), is_final))

    async def _send(self, reply: bytes, before: asyncio.Task[Any] | None) -> None:
        if before and not before.done():
            await asyncio.wait([before])
        await self._replies.put(reply)
