"""Threads for work that would stall the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from .errors import Unavailable

_Value = TypeVar("_Value")


class Helpers:
    """Each model has its own, so that one's backlog does not delay another."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="helper")

    async def run(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        # The context carries the request id into what `work` logs.
        context = contextvars.copy_context()
        try:
            future = self._pool.submit(context.run, work, *arguments)
        except RuntimeError:
            raise Unavailable("the model was unloaded") from None
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._pool.shutdown(wait=False)
