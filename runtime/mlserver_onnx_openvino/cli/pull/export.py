"""Has Optimum export a model that the hub has only as safetensors."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from ...config.hub.folder import read_json
from ...config.hub.model_config import Config, read_config
from ...config.hub.other_kinds import other_kind
from ...config.hub.sentence import read_modules
from ...core.errors import LoadError
from ...tasks.registry import TASKS

_REPORT_SECONDS = 10


def assets_of(name: str) -> Path:
    """Our folder for one repository, beside the hub's cache."""
    cache = Path(constants.HF_ASSETS_CACHE)
    return cache / "mlserver-onnx-openvino" / name.replace("/", "--")


def exported(name: str, snapshot: Path, fetch_weights: Callable[[], object]) -> Path:
    """A folder with the graphs. Each commit is exported only once."""
    home = assets_of(name)
    if (folder := home / snapshot.name).exists():
        return folder
    # Only sentence-transformers' export holds a module such as Dense.
    is_modular = read_modules([snapshot]).lacked
    # That library imports whatever the file names as a module.
    for module in read_json(snapshot / "modules.json") if is_modular else ():
        if not module["type"].startswith("sentence_transformers."):
            raise LoadError(f"its module {module['type']!r} is code of its own")
    if importlib.util.find_spec("optimum") is None:
        raise LoadError(
            "it has no ONNX file. To have it exported, install this package with its "
            "extra `export`: pip install '/path/to/checkout[export]'"
        )
    library = "sentence_transformers" if is_modular else "transformers"
    task = _task_of(read_config([snapshot]))
    fetch_weights()
    home.mkdir(parents=True, exist_ok=True)
    print(f"exporting {name} for {task}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=home) as scratch:
        command = [
            sys.executable,
            "-m",
            "optimum.commands.optimum_cli",
            "export",
            "onnx",
        ]
        command += ["--model", str(snapshot), "--task", task, "--library-name", library]
        draft = Path(scratch, "export")
        _run([*command, str(draft)], name)
        # The model's own files stay as they are on the hub.
        for path in draft.iterdir():
            if path.is_file() and not (
                ".onnx" in path.name or path.name == "tokenizer.json"
            ):
                path.unlink()
        if not folder.exists():
            draft.rename(folder)
    return folder


def _run(command: list[str], name: str) -> None:
    """Optimum's own output is mostly warnings, so this only says that it is at work."""
    started, streams = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(command, stdout=streams, stderr=streams, text=True) as child:
        try:
            while True:
                try:
                    _, errors = child.communicate(timeout=_REPORT_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    took = f"{time.monotonic() - started:.0f} s"
                    print(f"still exporting {name} after {took}", file=sys.stderr)
        finally:
            child.kill()
    if child.returncode:
        raise LoadError(f"Optimum cannot export it: {errors.strip()[-400:]}")


def _task_of(config: Config) -> str:
    tasks = (pair for kind in TASKS.values() for pair in kind.exports.items())
    if task := next((task for head, task in tasks if config.is_for(head)), None):
        return task
    # Most embedders were saved with the head that they were first trained with.
    if not config.is_for("ForMaskedLM") and (kind := other_kind(config)):
        raise LoadError(
            f"it is for {kind}, a task that this runtime does not have. To serve its "
            "graph as tensors, export it with `optimum-cli export onnx`"
        )
    if (
        config.is_encoder_decoder and config.is_for("ForConditionalGeneration")
    ) or config.is_for("MarianMT"):
        return "text2text-generation-with-past"
    if config.architectures and all(
        n.endswith(("Model", "ForMaskedLM")) for n in config.architectures
    ):
        return "feature-extraction"
    raise LoadError(
        f"we know no task for its architectures, {list(config.architectures)}: export "
        "it with `optimum-cli export onnx`, and serve that folder"
    )
