"""The `mlserver-onnx-openvino` command."""

import argparse
import asyncio
import json
import logging
import signal
import sys
from collections.abc import Sequence

from ..core.errors import LoadError, RequestError
from ..core.logs import logger, printable
from .arguments import parser
from .check import table
from .check.findings import check_model
from .measure.target import find_model
from .optimize import report
from .optimize.command import Optimization
from .optimize.report import OptimizeOptions
from .pull.command import pull
from .serve.command import serve


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        if options.command == "serve":
            serve(options)
        elif options.command == "pull":
            pull(options.name, options.output, options.revision, options.file)
            print(f"{options.name} is in {options.output}")
        else:
            # Whatever a server would warn of is in the report.
            logger.addHandler(logging.NullHandler())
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
        # As with Ctrl-C, the cancellation cleans up whatever was started.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    target = find_model(options.path)
    options.shapes = dict(options.shape)
    if options.command == "check":
        result = await check_model(target, options.shapes, _say)
        text = table.render(result)
    else:
        names = OptimizeOptions.__annotations__
        optimize_options = OptimizeOptions(
            **{name: getattr(options, name) for name in names}
        )
        result = await Optimization(target, optimize_options, _say).run()
        text = report.render(result)
    return json.dumps(result, indent=2) if options.json else text


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
