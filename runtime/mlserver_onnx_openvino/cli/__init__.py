"""The `mlserver-onnx-openvino` command."""

import argparse
import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import LoadError, RequestError
from ..core.logs import logger, printable
from .arguments import parser
from .check import table
from .check.findings import check_model
from .measure.subject import find_model
from .optimize import report
from .optimize.command import Optimization, Wishes


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    # Whatever a server would warn of is in the report.
    logger.addHandler(logging.NullHandler())
    try:
        print(asyncio.run(_run(options)))
    except (LoadError, RequestError) as error:
        if options.json:
            verdict = {"servable": False} if options.command == "check" else {}
            print(json.dumps(verdict | {"error": str(error)}))
        _say(f"error: {error}")
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        _say("interrupted")
        return 130
    return 0


async def _run(options: argparse.Namespace) -> str:
    if task := asyncio.current_task():
        # As for Ctrl-C, all that was begun is then cleared away.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    subject, shapes = find_model(_absolute(options.path)), dict(options.shape)
    if options.command == "check":
        found = await check_model(subject, shapes, _say)
        text = table.render(found)
    else:
        wishes = Wishes(
            options.samples and _absolute(options.samples),
            _absolute(options.output),
            options.min_agreement,
            options.max_minutes,
            options.concurrency,
            shapes,
        )
        found = await Optimization(subject, wishes, _say).run()
        text = report.render(found)
    return json.dumps(found, indent=2) if options.json else text


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
