"""Shows how far a long stage is: as a bar on a terminal, and in lines elsewhere."""

import contextlib
import contextvars
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .logs import printable

# A stage that is quicker than this shows no bar.
_BAR_DELAY_SECONDS = 1
_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 10
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"


class Status(NamedTuple):
    # The share of the stage that is done, from 0 to 1.
    done: float = 0.0
    step: str = ""


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(
    title: str,
    status: Callable[[], Status] = Status,
    write_line: Callable[[str], None] = say,
) -> Iterator[None]:
    """Shows the progress of the block. Another thread calls `status` now and then."""
    ended = threading.Event()
    has_succeeded = False

    def draw_bar() -> None:
        if ended.wait(_BAR_DELAY_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(desc=printable(title), total=1, bar_format=_BAR) as bar:
            bar.start_t -= _BAR_DELAY_SECONDS
            while not ended.wait(_REDRAW_SECONDS):
                bar.n, step = status()
                bar.set_postfix_str(step)
            if has_succeeded:
                bar.n = 1
                bar.set_postfix_str("")

    def write_lines() -> None:
        started = time.monotonic()
        for count in itertools.count(1):
            if ended.wait(_LINE_SECONDS * count):
                return
            done, step = status()
            seconds = f"{time.monotonic() - started:.0f} s"
            parts = [seconds, f"{done:.0%}" if done else "", step]
            write_line(f"{title}: {', '.join(filter(None, parts))}")

    is_terminal = sys.stderr and sys.stderr.isatty()
    # The context holds the name of the model, for the log.
    thread = threading.Thread(
        target=contextvars.copy_context().run,
        args=[draw_bar if is_terminal else write_lines],
        name="progress",
        daemon=True,
    )
    thread.start()
    try:
        yield
        has_succeeded = True
    finally:
        ended.set()
        thread.join()


def readable_size(size: float) -> str:
    """Formats a number of bytes for a person."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
