"""Keeps a storm of refusals to a few lines in the log."""

import asyncio
from dataclasses import dataclass

from ..core.errors import RequestError
from ..core.logs import logger, printable

# These reasons say nothing about the request itself, so their log lines are all alike.
_REASONS = {"queue_full", "timeout", "unavailable", "abandoned", "unauthenticated"}
_WINDOW_SECONDS = 5
_LINES_PER_WINDOW = 50


@dataclass
class _Window:
    lines_left: int
    unlogged: int = 0
    last_error: str = ""


class LogLimiter:
    """Counts refusals by model and reason. Only the event loop uses it."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, str], _Window] = {}

    def is_limited(self, label: str, reason: str) -> bool:
        window = self._windows.get((label, reason))
        return window is not None and not window.lines_left

    def deserves_line(self, label: str, error: RequestError) -> bool:
        """Returns whether to log the refusal.

        If not, it is counted in the window's summary.
        """
        if error.reason not in _REASONS:
            return True
        key = label, error.reason
        window = self._windows.get(key) or self._open(key, _LINES_PER_WINDOW)
        if window.lines_left:
            window.lines_left -= 1
            return True
        window.unlogged += 1
        window.last_error = error.message
        return False

    def _open(self, key: tuple[str, str], lines: int) -> _Window:
        window = _Window(lines)
        self._windows[key] = window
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
        if window.unlogged > _LINES_PER_WINDOW:
            self._open(key, 0)


log_limiter = LogLimiter()
