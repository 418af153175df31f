import contextlib
import io
import os
import sys
import termios

import pytest

from mlserver_onnx_openvino.core import progress as module
from mlserver_onnx_openvino.core.progress import Status, progress
from tests.support.server import eventually


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    for name in ("_BAR_DELAY_SECONDS", "_REDRAW_SECONDS", "_LINE_SECONDS"):
        monkeypatch.setattr(module, name, 0.01)


def test_a_file_gets_plain_lines():
    with (
        contextlib.redirect_stderr(io.StringIO()) as file,
        progress("loading \x1b[2J", lambda: Status(0.25, "reading")),
    ):
        eventually(file.getvalue)
    first_line = file.getvalue().split("\n")[0]
    assert first_line.startswith(r"loading \x1b[2J: ")
    assert first_line.endswith(" s, 25%, reading") and "\r" not in file.getvalue()


def test_a_terminal_gets_a_bar_that_ends_full(monkeypatch):
    screen, device = os.openpty()
    termios.tcsetwinsize(device, (24, 100))
    shown = b""
    with open(device, "w") as terminal, open(screen, "rb", buffering=0) as reader:
        monkeypatch.setattr(sys, "stderr", terminal)
        with progress("loading", lambda: Status(0.25, "reading")):
            while b"reading" not in shown:
                shown += reader.read(1000)
        while b"100%|" not in shown:
            shown += reader.read(1000)
    assert b"\rloading:  25%|" in shown
