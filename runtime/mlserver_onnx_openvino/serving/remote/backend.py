"""A model that runs in other processes: its own, or MLServer's workers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace

from ...core.errors import TimedOut, Unavailable
from ...core.messages import Backend, InferRequest, InferResult, Statistics
from ...core.paths import without_paths
from ..recipe import Recipe, VerifiedModel
from ..threads import run_detached
from .hosts import Host
from .keeper import Keeper
from .link import Interrupted, Link


class RemoteBackend(Backend):
    """Sends each request to the process that has the fewest.

    While no process has the model, requests wait for one to come back.
    """

    @classmethod
    async def open(
        cls,
        hosts: Sequence[Callable[[], Host]],
        model: VerifiedModel | str,
    ) -> "RemoteBackend":
        """`model` is only a name if the hosts have loaded it by themselves."""
        backend = cls(hosts, model)
        try:
            infos = await asyncio.gather(*(k.loaded() for k in backend._keepers))
        except BaseException:
            await backend._stop()
            raise
        backend.info = replace(
            infos[0],
            instances=sum(info.instances for info in infos),
            max_sequences=sum(info.max_sequences for info in infos),
        )
        return backend

    def __init__(
        self, hosts: Sequence[Callable[[], Host]], model: VerifiedModel | str
    ) -> None:
        self._verified = None if isinstance(model, str) else model
        name = model if isinstance(model, str) else model.name
        self._changed, self._is_closed = asyncio.Event(), False
        self._links: list[Link] = []
        self._keepers = [Keeper(name, h, self._recipe, self._on_change) for h in hosts]

    @property
    def is_ready(self) -> bool:
        return any(keeper.is_ready for keeper in self._keepers)

    def statistics(self) -> Statistics:
        total = Statistics()
        for keeper in self._keepers:
            total.counts.update(keeper.past_counts.copy())
        for link in self._links:
            total.queued += link.statistics.queued
            total.counts.update(link.statistics.counts)
        return total

    async def infer(self, request: InferRequest) -> InferResult:
        while True:
            link = self._least_busy() or await self._wait_for_link(request.deadline)
            try:
                return await link.infer(request)
            except Interrupted:
                if time.monotonic() >= request.deadline:
                    raise

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        has_begun = False
        while True:
            link = self._least_busy() or await self._wait_for_link(request.deadline)
            try:
                async with contextlib.aclosing(link.stream(request)) as parts:
                    async for part in parts:
                        has_begun = True
                        yield part
                return
            except Interrupted:
                if has_begun or time.monotonic() >= request.deadline:
                    raise

    async def close(self) -> None:
        await self._stop()
        if self._verified:
            await run_detached(self._verified.close)

    async def _stop(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(keeper.close() for keeper in self._keepers))
        self._on_change()

    async def _recipe(self) -> Recipe | None:
        return await run_detached(self._verified.recipe) if self._verified else None

    def _on_change(self) -> None:
        for link in self._links:
            # A model that a request has moved off OpenVINO stays off it.
            if self._verified and (reason := link.placement.fallback_reason):
                self._verified.plan.fallback_reason = reason
        self._links = [keeper.link for keeper in self._keepers if keeper.link]
        self._changed.set()
        self._changed = asyncio.Event()

    def _least_busy(self) -> Link | None:
        if len(self._links) == 1:
            return self._links[0]
        return min(self._links, key=lambda link: len(link.calls), default=None)

    async def _wait_for_link(self, deadline: float) -> Link:
        while not (link := self._least_busy()):
            if self._is_closed:
                raise Unavailable("the model was unloaded")
            if all(problems := [keeper.problem for keeper in self._keepers]):
                raise Unavailable(
                    f"the model cannot restart: {without_paths(str(problems[0]))}"
                )
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._changed.wait()
            except TimeoutError:
                raise TimedOut(
                    "the model is restarting, and was not back within its `timeout`"
                ) from None
        return link
