"""The command's arguments, and its help."""

import argparse
import os
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from ..conversion.request import WEIGHTS
from .measure.timing import CONCURRENCY
from .optimize.data_split import WANTED


def parser() -> argparse.ArgumentParser:
    main_parser = argparse.ArgumentParser(prog="mlserver-onnx-openvino")
    main_parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version(main_parser.prog)}"
    )
    commands = main_parser.add_subparsers(required=True, dest="command")
    main_parser.set_defaults(json=False)
    _add_serve_options(commands.add_parser("serve", help="start a server"))
    _add_pull_options(
        commands.add_parser("pull", help="write an ONNX folder for a model")
    )

    def add(name: str, summary: str, exit_codes: str) -> argparse.ArgumentParser:
        description = f"{summary.capitalize()}. {exit_codes}"
        command = commands.add_parser(name, help=summary, description=description)
        command.add_argument(
            "target",
            metavar="TARGET",
            help="a name on the Hugging Face hub, a model's folder, or an .onnx file",
        )
        _add_hub_options(command)
        command.add_argument(
            "--json", action="store_true", help="print JSON, not a table"
        )
        command.add_argument(
            "--shape",
            action="append",
            default=[],
            type=_shape,
            metavar="INPUT=1,3,224,224",
            help="the shape of a graph's input in made-up requests; repeat it for each "
            "input. Otherwise images have sides of 224, and texts 128 tokens",
        )
        return command

    _add_weights_option(
        add(
            "check",
            "show how a model would be served, and how fast",
            "Exits with 1 if it cannot be served.",
        )
    )
    _add_optimize_options(
        add(
            "optimize",
            "write a faster version of a model that still agrees with it",
            "Exits with 0 even if nothing was better, and then writes nothing.",
        )
    )
    listing = commands.add_parser("list", help="show what is kept on disk, with sizes")
    listing.add_argument("--json", action="store_true", help="print JSON, not a table")
    removal = commands.add_parser("rm", help="remove what is kept on disk for a model")
    removal.add_argument("names", nargs="+", metavar="MODEL", help="as `list` shows it")
    return main_parser


def _add_serve_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a name on the Hugging Face hub, a model's folder or .onnx file, or a "
        "folder of models",
    )
    _add_hub_options(command)
    _add_weights_option(command)
    _add_model_options(command)
    command.add_argument(
        "--api-key",
        metavar="KEY",
        help="require this bearer token. Other users of the machine can read a command "
        "line, but not MLSERVER_OPENVINO_API_KEY",
    )
    command.add_argument(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        metavar="KEY=VALUE",
        help="any other setting of the models or the server, such as threads=4, "
        "pipeline.prefix_cache=false or drain_seconds=10; repeat it for each",
    )
    command.add_argument("--host", help="the address to listen on (127.0.0.1)")
    for option, key, use in [
        ("--port", "http_port", "REST (8080)"),
        ("--grpc-port", "grpc_port", "gRPC (8081)"),
        ("--metrics-port", "metrics_port", "Prometheus (8082)"),
    ]:
        command.add_argument(
            option,
            dest=key,
            type=lambda text: int(_between(1, 65535)(text)),
            metavar="PORT",
            help=f"the port for {use}",
        )


def _add_model_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="the name that callers use; any further names are aliases",
    )
    command.add_argument(
        "--max-model-len",
        type=_token_count,
        metavar="TOKENS",
        help="the most tokens in a text, or in a prompt and its answer: 4096 or 4K",
    )
    command.add_argument(
        "--chat-template",
        metavar="FILE",
        help="a Jinja template, or its text, in place of the model's own",
    )
    command.add_argument(
        "--draft-model",
        metavar="NAME",
        help="a small language model with the same tokenizer, by its hub name or its "
        "folder. It guesses tokens, which makes a lone caller's answer faster and "
        "never changes it",
    )
    command.add_argument(
        "--truncate",
        action="store_true",
        help="cut a text that is too long for an embedder, a classifier or a reranker, "
        "where it would be refused",
    )


def _add_weights_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--weights",
        choices=WEIGHTS,
        help="convert a language model's weights to this size. int8 takes a quarter of "
        "the memory of f32, and int4 is smaller still but less exact",
    )


def _add_pull_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "target",
        metavar="NAME",
        help="a name on the hub, such as Xenova/all-MiniLM-L6-v2, or a local folder",
    )
    _add_weights_option(command)
    command.add_argument(
        "--output",
        required=True,
        type=_path,
        metavar="FOLDER",
        help="a folder that does not exist yet, such as models/minilm/1",
    )
    _add_hub_options(command)


def _add_hub_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--revision", help="a branch, a tag or a commit (main)")
    command.add_argument(
        "--file",
        action="append",
        default=[],
        help="one of several graphs on the hub, such as model_quantized.onnx; repeat "
        "it for each part of an encoder-decoder",
    )


def _add_optimize_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--output",
        required=True,
        type=_path,
        metavar="FOLDER",
        help="the new version's folder, such as models/my-model/2",
    )
    command.add_argument(
        "--samples",
        type=_path,
        metavar="FILE_OR_FOLDER",
        help="a folder of images, a text file with one text a line, JSON Lines of "
        f"requests, or an .npz file; {WANTED} or more. Without it, INT8 is not tried",
    )
    command.add_argument(
        "--weights",
        choices=WEIGHTS,
        help="write a text generator with weights of this size, whatever its "
        "agreement turns out to be. It needs no samples",
    )
    command.add_argument(
        "--min-agreement",
        type=_between(0, 1),
        default=0.99,
        help="the least mean agreement with the original, from 0 to 1 (%(default)s)",
    )
    command.add_argument(
        "--max-minutes",
        type=_between(0.001, 10080),
        default=20,
        help="end within this time, with the best that was found (%(default)s)",
    )
    command.add_argument(
        "--concurrency",
        type=lambda text: int(_between(1, 1024)(text)),
        default=CONCURRENCY,
        help="the callers to time with; 1 finds the lowest latency (%(default)s)",
    )


def _between(lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = float(text)
        if not lowest <= value <= highest:
            raise argparse.ArgumentTypeError(
                f"expected {lowest} to {highest}, got {text!r}"
            )
        return value

    return number


def _token_count(text: str) -> int:
    """As in vLLM, k stands for 1,000 and K for 1,024."""
    match = re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected 4096 or 4K, got {text!r}")
    return int(match[1]) * {"": 1, "k": 1000, "K": 1024}[match[2]]


def _assignment(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, value


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)[=:]\[?(\d{1,9}(?:[,x] ?\d{1,9})*)\]?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected INPUT=1,3,224,224, got {text!r}")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def _path(text: str) -> Path:
    return Path(os.path.abspath(text))
