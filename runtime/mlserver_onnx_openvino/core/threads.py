"""Threads for work that would stall the event loop."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from .errors import TimedOut, Unavailable, panics_as_errors
from .runs import active_runs, current_call

_Value = TypeVar("_Value")


class WorkerThreads:
    """A thread pool. Each model has its own, so that its backlog delays no other."""

    def __init__(self, count: int, counts_as_runs: bool = False) -> None:
        """With `counts_as_runs`, the watchdog ends the process if the work goes too
        far.

        That is for users' code. Our own code has limits that harm no other caller.
        """
        self.count = count
        self._wrapper = _as_run if counts_as_runs else _without_panics
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="worker")

    async def run(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        return await asyncio.wrap_future(self._submit(work, arguments))

    async def start_by(
        self, deadline: float, work: Callable[..., _Value], *arguments: Any
    ) -> _Value:
        """Works like `run`, but raises `TimedOut` if the work cannot start by
        `deadline`.
        """
        future = self._submit(work, arguments)
        late = False

        def expire() -> None:
            nonlocal late
            late = future.cancel()

        timer = asyncio.get_running_loop().call_later(
            deadline - time.monotonic(), expire
        )
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if late:
                raise TimedOut.in_queue() from None
            raise
        finally:
            timer.cancel()

    def _submit(
        self, work: Callable[..., _Value], arguments: tuple[Any, ...]
    ) -> Future[_Value]:
        # The context carries the request id into what `work` logs.
        context = contextvars.copy_context()
        try:
            return self._pool.submit(context.run, self._wrapper, work, *arguments)
        except RuntimeError:
            raise Unavailable("the model was unloaded") from None

    def close(self) -> None:
        self._pool.shutdown(wait=False)


def _as_run(work: Callable[..., _Value], *arguments: Any) -> _Value:
    active_runs.begin((current_call.get(),))
    try:
        return _without_panics(work, *arguments)
    finally:
        active_runs.end()


def _without_panics(work: Callable[..., _Value], *arguments: Any) -> _Value:
    with panics_as_errors():
        return work(*arguments)


async def run_detached(
    work: Callable[[], _Value],
    *,
    discard: Callable[[_Value], object] | None = None,
    cancelled: threading.Event | None = None,
) -> _Value:
    """Run `work` in a thread of its own, which nothing waits for if it never ends.

    If the caller is cancelled, `cancelled` is set, and a result goes to `discard`.
    """
    future = Future[_Value]()
    context = contextvars.copy_context()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with panics_as_errors():
                result = context.run(work)
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

    def clean_up(done: Future[_Value]) -> None:
        if discard and not done.exception():
            discard(done.result())

    threading.Thread(target=run, name="detached", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if cancelled:
            cancelled.set()
        future.add_done_callback(clean_up)
        raise


async def all_or_none(tasks: Sequence[asyncio.Task[None]]) -> None:
    """Waits for all tasks, or cancels them and raises the first error.

    A `TaskGroup` would wrap that error in a group.
    """
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
