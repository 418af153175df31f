"""Keeps a model running in another process, and brings it back if that dies."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from ...core.errors import LoadError, RequestError
from ...core.logs import logger, printable
from ...core.messages import ModelInfo
from ...core.processes import describe_exit
from ..recipe import Recipe
from .hosts import Host, wait_for_exit
from .link import Link

_POLL_SECONDS = 0.25
# A process reports every second, unless it is stopped or some code keeps its GIL. After
# the first of these times it is not ready, and after the second it is killed.
_UNREADY_SECONDS, _HUNG_SECONDS = 5, 30
_LONGEST_RETRY_SECONDS = 30


class Keeper:
    """Runs on the event loop. It calls `on_change` when `link` or `problem` changes."""

    def __init__(
        self,
        name: str,
        new_host: Callable[[], Host],
        get_recipe: Callable[[], Awaitable[Recipe | None]],
        on_change: Callable[[], None],
    ) -> None:
        self._name, self._new_host = name, new_host
        self._get_recipe, self._on_change = get_recipe, on_change
        # None while the model is not loaded.
        self.link: Link | None = None
        # Why the last attempt to bring the model back failed.
        self.problem: str | None = None
        # Those of the processes that are gone, and the restarts.
        self.past_counts = Counter[str]()
        self._first_load = asyncio.Future[ModelInfo]()
        self._task = asyncio.create_task(self._keep())

    @property
    def is_ready(self) -> bool:
        link = self.link
        return bool(link and link.is_ready and link.silent_seconds < _UNREADY_SECONDS)

    async def loaded(self) -> ModelInfo:
        """The outcome of the first load. If that fails, there is no second."""
        return await self._first_load

    async def close(self) -> None:
        self._first_load.cancel()
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep(self) -> None:
        pause = 0.0
        while True:
            try:
                await self._one_life()
                pause = 0
            except Exception as error:
                if not self._first_load.done():
                    self._first_load.set_exception(error)
                    return
                pause = min(2 * pause or 0.5, _LONGEST_RETRY_SECONDS)
                if (problem := printable(str(error))) != self.problem:
                    logger.error("model %r cannot restart: %s", self._name, problem)
                self.problem = problem
                self._on_change()
                await asyncio.sleep(pause)

    async def _one_life(self) -> None:
        host, link = self._new_host(), Link()
        try:
            recipe, started = await self._get_recipe(), time.monotonic()
            end = await host.connect()
            watching = asyncio.create_task(self._watch(host, link))
            try:
                self._hung_seconds = float("inf")
                info = await link.open(end, recipe)
                self._set_patience(host, link, recipe, time.monotonic() - started)
                self._publish(link, info)
                cause = await watching
            except RequestError as error:
                raise LoadError(f"while it loaded, {error.message}") from None
            finally:
                watching.cancel()
        finally:
            self._withdraw(link)
            link.fail("the model was unloaded")
            host.release()
            if host.is_own:
                await wait_for_exit(host)
        logger.error("model %r is being restarted, as %s", self._name, printable(cause))
        self.past_counts += link.statistics.counts
        self.past_counts["restarts"] += 1

    def _set_patience(
        self, host: Host, link: Link, recipe: Recipe | None, load_seconds: float
    ) -> None:
        link.silent_seconds = 0
        if host.is_own and recipe:
            longest = min(
                recipe.options.max_run_seconds or _HUNG_SECONDS, _HUNG_SECONDS
            )
            # It may have to compile again, and cannot report meanwhile.
            self._hung_seconds = max(longest, _UNREADY_SECONDS) + 2 * load_seconds

    def _publish(self, link: Link, info: ModelInfo) -> None:
        self.link, self.problem = link, None
        if self._first_load.done():
            logger.info("model %r is back", self._name)
        else:
            self._first_load.set_result(info)
        self._on_change()

    def _withdraw(self, link: Link) -> None:
        if self.link is link:
            self.link = None
            self._on_change()

    async def _watch(self, host: Host, link: Link) -> str:
        """Waits until the process is lost, and fails its calls. Returns the cause."""
        while (
            not link.closed.is_set()
            and host.exit_code() is None
            and link.silent_seconds < self._hung_seconds
        ):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), _POLL_SECONDS)
            link.silent_seconds += _POLL_SECONDS
        self._withdraw(link)
        if link.silent_seconds >= self._hung_seconds:
            how = f"did not respond for {self._hung_seconds:.0f} s, and was killed"
        else:
            # Its last words may still be in the socket.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), _POLL_SECONDS)
            if link.ending:
                how = f"was ended: {link.ending[1].message}"
            elif (code := await wait_for_exit(host)) is not None:
                how = describe_exit(code)
            else:
                how = "closed its connection"
        cause = f"the model's {'process' if host.is_own else 'worker'} {how}"
        link.fail(cause)
        return cause
