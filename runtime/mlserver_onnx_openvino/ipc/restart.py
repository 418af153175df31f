"""Restarts a child process whenever it ends."""

import asyncio
from collections.abc import Awaitable, Callable

MAX_DELAY_SECONDS = 30
_FIRST_DELAY_SECONDS = 0.5


async def keep_running(
    run_process: Callable[[], Awaitable[bool]],
    is_needed: Callable[[], bool] = lambda: True,
) -> None:
    """Calls `run_process` again each time that it returns, while `is_needed`.

    `run_process` starts a process, waits for its end, and returns whether it had
    worked. If one process after another does not, the delay between them doubles.
    """
    delay = 0.0
    while is_needed():
        if await run_process():
            delay = 0.0
            continue
        await asyncio.sleep(delay)
        delay = min(max(2 * delay, _FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)
