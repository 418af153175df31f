"""The `mlserver-onnx-openvino` command."""

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import LoadError, RequestError
from ..core.logs import logger, printable
from .check.findings import check_model
from .check.subject import find_model
from .check.table import render


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Whatever a server would warn of is in the report.
    logger.addHandler(logging.NullHandler())
    try:
        subject = find_model(Path(os.path.abspath(options.path)))
        findings = check_model(
            subject,
            dict(options.shape),
            lambda step: print(f"{step} ...", file=sys.stderr, flush=True),
        )
    except (LoadError, RequestError) as error:
        if options.json:
            print(json.dumps({"servable": False, "error": str(error)}))
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    print(json.dumps(findings, indent=2) if options.json else render(findings))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlserver-onnx-openvino", epilog="To serve, run `mlserver start FOLDER`."
    )
    summary = "show how a model would be served, and how fast"
    check = parser.add_subparsers(required=True, dest="command").add_parser(
        "check",
        help=summary,
        description=f"{summary.capitalize()}. Exits with 1 if it cannot be served.",
    )
    check.add_argument("path", help="an .onnx file, or a model's folder")
    check.add_argument("--json", action="store_true", help="print JSON, not a table")
    check.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="INPUT=1,3,224,224",
        help="the shape to compare and time an input with; repeat it for each input. "
        "Otherwise free dimensions get small sizes",
    )
    return parser


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    found = re.fullmatch(r"(.+)[=:]\[?(\d{1,9}(?:[,x] ?\d{1,9})*)\]?", text)
    if found is None:
        raise argparse.ArgumentTypeError(f"expected INPUT=1,3,224,224, got {text!r}")
    return found[1], tuple(map(int, re.findall(r"\d+", found[2])))
