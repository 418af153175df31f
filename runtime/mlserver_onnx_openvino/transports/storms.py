"""Makes a storm of refusals cheap: few lines in the log, and few timers."""

import asyncio
import math
from dataclasses import dataclass

from ..core.errors import RequestError
from ..core.logs import logger, printable

# These say nothing about the request itself, so one line is much like the next.
_REASONS = {"queue_full", "timeout", "unavailable", "abandoned", "unauthenticated"}
_WINDOW_SECONDS, _LINES_A_WINDOW = 5, 50
_PAUSE_STEP_SECONDS = 0.025


@dataclass
class _Window:
    lines_left: int
    unlogged: int = 0
    last_error: str = ""


class Storms:
    """Counts refusals by model and reason. Only the event loop uses it."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, str], _Window] = {}
        self._paused: dict[int, list[asyncio.Future[None]]] = {}

    def is_raging(self, label: str, reason: str) -> bool:
        window = self._windows.get((label, reason))
        return window is not None and not window.lines_left

    def deserves_line(self, label: str, error: RequestError) -> bool:
        """If not, the refusal is counted in the line at the end of the window."""
        if error.reason not in _REASONS:
            return True
        key = label, error.reason
        window = self._windows.get(key) or self._open(key, _LINES_A_WINDOW)
        if window.lines_left:
            window.lines_left -= 1
            return True
        window.unlogged += 1
        window.last_error = error.message
        return False

    def pause(self, seconds: float) -> asyncio.Future[None]:
        """As `asyncio.sleep`, but rounded up so that many refusals share one timer."""
        loop = asyncio.get_running_loop()
        step = math.ceil((loop.time() + seconds) / _PAUSE_STEP_SECONDS)
        if step not in self._paused:
            self._paused[step] = []
            loop.call_at(step * _PAUSE_STEP_SECONDS, self._resume, step)
        self._paused[step].append(future := loop.create_future())
        return future

    def _resume(self, step: int) -> None:
        for future in self._paused.pop(step):
            if not future.done():
                future.set_result(None)

    def _open(self, key: tuple[str, str], lines: int) -> _Window:
        window = self._windows[key] = _Window(lines)
        asyncio.get_running_loop().call_later(_WINDOW_SECONDS, self._close, key)
        return window

    def _close(self, key: tuple[str, str]) -> None:
        window = self._windows.pop(key)
        if window.unlogged:
            logger.warning(
                "%s refused %d more requests in %d s, reason=%s error=%s",
                printable(key[0]),
                window.unlogged,
                _WINDOW_SECONDS,
                key[1],
                printable(window.last_error),
            )
        if window.unlogged > _LINES_A_WINDOW:
            self._open(key, 0)


storms = Storms()
