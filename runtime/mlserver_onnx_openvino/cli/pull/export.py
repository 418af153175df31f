"""Has Optimum export a model that the hub has only as safetensors."""

import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...config.hub.folder import read_json
from ...config.hub.model_config import Config, read_config
from ...config.hub.other_kinds import other_kind
from ...config.hub.sentence import read_modules
from ...core.errors import LoadError, install_advice
from ...core.processes import describe_exit, start_child
from ...tasks.registry import TASKS
from . import optimum_export
from .drafts import draft_in
from .repository import assets_of

_REPORT_SECONDS = 10
# Raise this whenever the exports that are kept can no longer be trusted.
_EXPORT_VERSION = 2
_USE_A_CONVERSION = "Look on the hub for an ONNX conversion of it"


def exported(name: str, snapshot: Path, fetch_weights: Callable[[], object]) -> Path:
    """Returns a folder with the graphs. Each commit is exported only once."""
    home = assets_of(name)
    folder = home / f"{snapshot.name}.{_EXPORT_VERSION}"
    if folder.exists():
        return folder
    # Only sentence-transformers' export holds a module such as Dense.
    is_modular = read_modules([snapshot]).unsupported
    # That library imports whatever the file names as a module.
    for module in read_json(snapshot / "modules.json") if is_modular else ():
        if not module["type"].startswith("sentence_transformers."):
            raise LoadError(f"its module {module['type']!r} is code of its own")
    config = read_config([snapshot])
    task = _task_of(config)
    _refuse_own_code(config)
    if importlib.util.find_spec("optimum") is None:
        raise LoadError(
            f"it has no ONNX file. To have it exported, {install_advice('export')}"
        )
    library = "sentence_transformers" if is_modular else "transformers"
    fetch_weights()
    print(f"exporting {name} for {task}", file=sys.stderr, flush=True)
    with draft_in(home) as draft:
        _run(name, str(snapshot), task, library, str(draft))
        # The model's own files stay as they are on the hub.
        for path in draft.iterdir():
            if path.is_file() and not (
                ".onnx" in path.name or path.name == "tokenizer.json"
            ):
                path.unlink()
        if not folder.exists():
            draft.rename(folder)
    return folder


def _run(name: str, *arguments: str) -> None:
    """Optimum's own output is mostly warnings, so this only says that it is at work."""
    started = time.monotonic()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with start_child(optimum_export.__name__, *arguments, **streams) as child:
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
    if child.returncode == 0:
        return
    cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode < 0:
        raise LoadError(f"the export {describe_exit(child.returncode)}")
    if child.returncode != optimum_export.REFUSED:
        cause = f"Optimum cannot export it: {cause:.400}"
    raise LoadError(f"{cause.rstrip('.')}. {_USE_A_CONVERSION}")


def _refuse_own_code(config: Config) -> None:
    """transformers would build its own class of that `model_type` instead.

    A language model keeps its `auto_map` after transformers has taken its class over,
    under the name that the type gives. The check of the weights covers those.
    """
    mapped = (config.model_extra or {}).get("auto_map") or {}
    classes = [str(path) for key, path in mapped.items() if key.startswith("AutoModel")]
    native = f"{config.model_type}ForCausalLM".replace("_", "").lower()
    is_taken_over = any(path.lower().endswith(f".{native}") for path in classes)
    if classes and not (is_taken_over and config.is_decoder_only):
        raise LoadError(
            f"its model is code of its own, {classes[0]!r:.100}, which we do not run. "
            f"{_USE_A_CONVERSION}"
        )


def _task_of(config: Config) -> str:
    tasks = (pair for kind in TASKS.values() for pair in kind.exports.items())
    if task := next((task for head, task in tasks if config.is_for(head)), None):
        return task
    # Most embedders were saved with the head that they were first trained with.
    if not config.is_for("ForMaskedLM") and (kind := other_kind(config)):
        raise LoadError(
            f"it is for {kind}, a task that this runtime does not have. To serve its "
            "graph as tensors, look on the hub for an ONNX conversion of it"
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
        f"we know no task for its architectures, {list(config.architectures)}. "
        f"{_USE_A_CONVERSION}"
    )
