"""The `mlserver-onnx-openvino` command."""

import argparse
import asyncio
import json
import logging
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import LoadError, RequestError
from ..core.logs import logger
from ..core.progress import say
from .arguments import parser
from .check import table
from .check.findings import check_model
from .disk.command import list_items, remove_models
from .measure.target import Target, find_model
from .optimize import report
from .optimize.command import Optimization
from .optimize.report import OptimizeOptions
from .pull.command import pull
from .pull.source import PullRequest
from .serve.command import serve
from .serve.targets import root_for


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        if options.command == "serve":
            serve(options)
        elif options.command == "pull":
            pull(_request_for(options, options.weights), options.output)
            print(f"{options.target} is in {options.output}")
        elif options.command == "list":
            print(list_items(options.json))
        elif options.command == "rm":
            print(remove_models(options.names))
        else:
            _measure(options)
    except (LoadError, RequestError) as error:
        if options.json:
            verdict = {"servable": False} if options.command == "check" else {}
            print(json.dumps(verdict | {"error": str(error)}))
        say(f"error: {error}")
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("interrupted")
        return 130
    return 0


def _request_for(options: argparse.Namespace, weights: str | None) -> PullRequest:
    is_loaded = options.command == "check"
    return PullRequest(
        options.target, options.revision, options.file, weights, is_loaded
    )


def _measure(options: argparse.Namespace) -> None:
    """Runs `check` or `optimize`."""
    # Whatever a server would warn of is in the report.
    logger.addHandler(logging.NullHandler())
    # `optimize` needs the original, and converts the weights itself.
    weights = options.weights if options.command == "check" else None
    with tempfile.TemporaryDirectory(prefix="mlserver-model-") as scratch:
        root = root_for([_request_for(options, weights)], Path(scratch))
        target = find_model(root)
        if root == Path(scratch):
            target = replace(target, origin=options.target)
        print(asyncio.run(_run(target, options)))


async def _run(target: Target, options: argparse.Namespace) -> str:
    if task := asyncio.current_task():
        # As with Ctrl-C, the cancellation cleans up whatever was started.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    options.shapes = dict(options.shape)
    if options.command == "check":
        result = await check_model(target, options.shapes, say)
        text = table.render(result)
    else:
        names = OptimizeOptions.__annotations__
        optimize_options = OptimizeOptions(
            **{name: getattr(options, name) for name in names}
        )
        result = await Optimization(target, optimize_options, say).run()
        text = report.render(result)
    return json.dumps(result, indent=2) if options.json else text
