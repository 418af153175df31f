"""Has Optimum export a model that comes only as safetensors."""

import functools
import importlib.util
import subprocess
from pathlib import Path

from ...config.hub.folder import read_json
from ...config.hub.model_config import Config, read_config
from ...config.hub.other_kinds import other_kind
from ...config.hub.sentence import read_modules
from ...core.errors import LoadError, install_advice
from ...core.processes import describe_exit, start_child
from ...core.progress import progress, say
from ...tasks.registry import TASKS
from . import optimum_export
from .kept import kept
from .selection import export_sources
from .source import Source

_USE_A_CONVERSION = "Look on the hub for an ONNX conversion of it"


def exported(source: Source, snapshot: Path, reason: str) -> Path:
    """Returns a folder with the graphs.

    `reason` says why they cannot be built directly.
    """
    write = functools.partial(_export, source, snapshot, reason)
    return kept(source.home(), source.version(), "export", write)


def _export(source: Source, snapshot: Path, reason: str, draft: Path) -> None:
    # Only sentence-transformers' export holds a module such as Dense.
    is_modular = read_modules([snapshot]).unsupported
    # That library imports whatever the file names as a module.
    for module in read_json(snapshot / "modules.json") if is_modular else ():
        if not module["type"].startswith("sentence_transformers."):
            raise LoadError(f"its module {module['type']!r} is code of its own")
    config = read_config([snapshot])
    task = _task_of(config)
    refuse_own_code(config)
    # Only a language model could have done without Optimum.
    cause = f", as {reason}" if config.is_decoder_only else ""
    if importlib.util.find_spec("optimum") is None:
        raise LoadError(
            f"it has no ONNX file, and needs Optimum{cause}. To have it exported, "
            f"{install_advice('export')}"
        )
    library = "sentence_transformers" if is_modular else "transformers"
    source.fetch(export_sources(source.names))
    title = f"exporting {source.name} with Optimum"
    say(f"{title} for {task}{cause}")
    with progress(title):
        _run(str(snapshot), task, library, str(draft))
    source.require_unchanged()
    # The model's own files stay as they are.
    for path in draft.iterdir():
        if path.is_file() and not (
            ".onnx" in path.name or path.name == "tokenizer.json"
        ):
            path.unlink()


def _run(*arguments: str) -> None:
    """Optimum's own output is mostly warnings, so it is not shown."""
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with start_child(optimum_export.__name__, *arguments, **streams) as child:
        try:
            _, errors = child.communicate()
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


def refuse_own_code(config: Config) -> None:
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
