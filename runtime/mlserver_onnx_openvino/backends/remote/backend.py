"""A model that runs in one or more processes of its own."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from ...core.errors import TimedOut, Unavailable
from ...core.messages import Statistics
from ...core.paths import without_paths
from ...core.threads import run_detached
from ...ipc.process import ChildProcess
from ..spec import SpecSource
from .client import ModelClient
from .client_backend import ClientBackend
from .supervisor import ProcessSupervisor


class RemoteBackend(ClientBackend):
    """Sends each request to the process that has the fewest requests.

    While no process has the model, requests wait for one to come back.
    """

    @classmethod
    async def open(
        cls, model: SpecSource, count: int, new_process: Callable[[], ChildProcess]
    ) -> "RemoteBackend":
        backend = cls(model, count, new_process)
        try:
            infos = await asyncio.gather(*(s.first_load for s in backend._supervisors))
        except BaseException:
            await backend._stop()
            raise
        backend.info = replace(infos[0], instances=count * infos[0].instances)
        return backend

    def __init__(
        self, model: SpecSource, count: int, new_process: Callable[[], ChildProcess]
    ) -> None:
        self._model = model
        self._changed = asyncio.Event()
        self._is_closed = False
        self.process_count = count
        self.weight_bytes = model.plan.weight_bytes
        self._clients: list[ModelClient] = []
        self._supervisors = [
            ProcessSupervisor(model, new_process, self._on_change) for _ in range(count)
        ]

    def problem(self) -> str | None:
        is_ready = any(supervisor.is_ready for supervisor in self._supervisors)
        return None if is_ready else "its process is being restarted"

    def statistics(self) -> Statistics:
        total = Statistics()
        for supervisor in self._supervisors:
            total.counts.update(supervisor.past_counts.copy())
        for client in self._clients:
            total.queued += client.statistics.queued
            total.prefix_cache_bytes += client.statistics.prefix_cache_bytes
            total.counts.update(client.statistics.counts)
        return total

    def fall_back(self, reason: str) -> None:
        """The process has fallen back by itself.

        This keeps it that way after a restart.
        """
        self._model.plan.fallback_reason = reason

    async def close(self) -> None:
        await self._stop()
        await run_detached(self._model.close)

    async def _stop(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors))
        self._on_change()

    def _on_change(self) -> None:
        self._clients = [each.client for each in self._supervisors if each.client]
        self._changed.set()
        self._changed = asyncio.Event()

    def _least_busy(self) -> ModelClient | None:
        return min(self._clients, key=lambda client: client.request_count, default=None)

    async def route(self, deadline: float) -> tuple[ModelClient, int]:
        while not (client := self._least_busy()):
            if self._is_closed:
                raise Unavailable("the model was unloaded")
            problems = [each.problem for each in self._supervisors]
            if all(problems):
                problem = without_paths(str(problems[0]))
                raise Unavailable(f"the model cannot restart: {problem}")
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._changed.wait()
            except TimeoutError:
                raise TimedOut(
                    "the model is restarting, and was not back within its `timeout`"
                ) from None
        return client, 0
