"""The main process's side: sends each call to the worker with the fewest pending."""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable, Hashable
from dataclasses import replace

from ...core.errors import RequestError, Unavailable
from ...core.messages import Backend, InferRequest, InferResult, ModelInfo
from .channel import Channel


class _Link:
    """The connection to one worker, and the calls that await its reply."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        self.pending: dict[int, asyncio.Future[InferResult]] = {}
        self.channel = Channel(self._resolve, self._fail_all)
        self._on_close = on_close

    def _resolve(self, number: int, result: InferResult | RequestError) -> None:
        future = self.pending.pop(number, None)
        if future is None or future.done():
            return
        if isinstance(result, InferResult):
            future.set_result(result)
        else:
            future.set_exception(result)

    def _fail_all(self) -> None:
        for number in list(self.pending):
            self._resolve(number, Unavailable("the worker that had this request died"))
        self._on_close()


class RemoteBackend(Backend):
    """`on_loss` is called with a worker's key when its connection closes."""

    def __init__(self, on_loss: Callable[[Hashable], None]) -> None:
        self._on_loss = on_loss
        self._links: dict[Hashable, _Link] = {}
        self._numbers = itertools.count()
        self._linked = asyncio.Event()

    def reaches(self, worker: Hashable) -> bool:
        return worker in self._links

    async def add(self, worker: Hashable, end: socket.socket, info: ModelInfo) -> None:
        link = _Link(lambda: self._remove(worker))
        await link.channel.open(end)
        self._links[worker] = link
        self.info = replace(info, instances=info.instances * len(self._links))
        self._linked.set()

    async def infer(self, request: InferRequest) -> InferResult:
        while not self._links:
            try:
                await asyncio.wait_for(
                    self._linked.wait(), request.deadline - time.monotonic()
                )
            except TimeoutError:
                raise Unavailable("the model's worker died, and is not back") from None
        link = min(self._links.values(), key=lambda link: len(link.pending))
        number, future = next(self._numbers), asyncio.Future[InferResult]()
        link.channel.send(number, request)
        link.pending[number] = future
        try:
            return await future
        finally:
            if link.pending.pop(number, None):
                link.channel.send(number, None)  # This withdraws the call.

    def close(self) -> None:
        links, self._links = self._links, {}
        self._linked.clear()
        for link in links.values():
            link.channel.close()

    def _remove(self, worker: Hashable) -> None:
        if self._links.pop(worker, None):
            self._on_loss(worker)
        if not self._links:
            self._linked.clear()
