"""Keeps a model running in another process, and brings it back if that dies."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable

from ...config.model_info import ModelInfo
from ...core.errors import LoadError, RequestError
from ...core.logs import logger, printable
from ...core.processes import describe_exit
from ...core.threads import run_detached
from ...ipc.process import ChildProcess
from ...ipc.restart import keep_running
from ..spec import SpecSource
from .client import ModelClient

_POLL_SECONDS = 0.25
# A process reports every second, unless it is stopped or some code holds its GIL. After
# the first of these times it counts as not ready, and after the second it is killed.
_UNREADY_SECONDS = 5
_HUNG_SECONDS = 30


class ProcessSupervisor:
    """On the event loop, calls `on_change` when `client` or `problem` changes."""

    def __init__(
        self,
        model: SpecSource,
        new_process: Callable[[], ChildProcess],
        on_change: Callable[[], None],
    ) -> None:
        self._model = model
        self._new_process = new_process
        self._on_change = on_change
        # This is None while the model is not loaded.
        self.client: ModelClient | None = None
        # Why the last attempt to bring the model back failed.
        self.problem: str | None = None
        # These count the restarts, and the events of the processes that are gone.
        self.past_counts = Counter[str]()
        # If the first load fails, there is no second.
        self.first_load = asyncio.Future[ModelInfo]()
        self._first_load_failed = False
        self._task = asyncio.create_task(
            keep_running(self._run_or_report, self._is_needed)
        )

    @property
    def is_ready(self) -> bool:
        client = self.client
        return bool(client and client.silent_seconds < _UNREADY_SECONDS)

    async def close(self) -> None:
        self.first_load.cancel()
        self._task.cancel()
        await asyncio.wait([self._task])

    def _is_needed(self) -> bool:
        return not self._first_load_failed

    async def _run_or_report(self) -> bool:
        """Returns whether the process loaded the model."""
        try:
            await self._run_process()
            return True
        except Exception as error:
            if not self.first_load.done():
                self._first_load_failed = True
                self.first_load.set_exception(error)
                return False
            problem = printable(str(error))
            if problem != self.problem:
                logger.error("model %r cannot restart: %s", self._model.name, problem)
            self.problem = problem
            self._on_change()
            return False

    async def _run_process(self) -> None:
        process = self._new_process()
        client = ModelClient()
        client.handover = process.handover
        self._hung_seconds = math.inf
        watching = asyncio.create_task(self._watch(process, client))
        try:
            spec = await run_detached(self._model.spec)
            started = time.monotonic()
            info = await client.open(process.socket, spec)
            run_limit = min(
                spec.options.max_run_seconds or _HUNG_SECONDS, _HUNG_SECONDS
            )
            # The process may have to compile again, and cannot report while it does.
            compile_allowance = 2 * (time.monotonic() - started)
            client.silent_seconds = 0
            self._hung_seconds = max(run_limit, _UNREADY_SECONDS) + compile_allowance
            self._publish(client, info)
            cause = printable(await watching)
        except RequestError as error:
            raise LoadError(f"while it loaded, {error.message}") from None
        finally:
            watching.cancel()
            self._withdraw(client)
            client.fail("the model was unloaded")
            await process.kill()
        logger.error("model %r is being restarted, as %s", self._model.name, cause)
        self.past_counts += client.statistics.counts
        self.past_counts["restarts"] += 1

    def _publish(self, client: ModelClient, info: ModelInfo) -> None:
        self.client = client
        self.problem = None
        if self.first_load.done():
            logger.info("model %r is back", self._model.name)
        else:
            self.first_load.set_result(info)
        self._on_change()

    def _withdraw(self, client: ModelClient) -> None:
        if self.client is client:
            self.client = None
            self._on_change()

    async def _watch(self, process: ChildProcess, client: ModelClient) -> str:
        """Waits until the process is lost, and fails its calls. Returns the cause."""
        while (
            not client.closed.is_set()
            and process.child.poll() is None
            and client.silent_seconds < self._hung_seconds
        ):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(client.closed.wait(), _POLL_SECONDS)
            client.silent_seconds += _POLL_SECONDS
        self._withdraw(client)
        if client.silent_seconds >= self._hung_seconds:
            how = f"did not respond for {self._hung_seconds:.0f} s, and was killed"
        else:
            # Its last message may still be in the socket.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(client.closed.wait(), _POLL_SECONDS)
            if client.blame:
                how = f"was ended: {client.blame[1].message}"
            elif (code := await process.exit_code()) is not None:
                how = describe_exit(code)
            else:
                how = "closed its connection"
        cause = f"the model's process {how}"
        client.fail(cause)
        return cause
