"""Finds a model's ONNX file, and the files that go with it."""

import errno
import io
import json
import os
import re
import stat
import urllib.parse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import LoadError
from ..core.paths import refuse_outside_link
from ..core.tensors import listed
from .exports import export_parts, plain_variant
from .versions import version_folders

_LFS_POINTER = b"version https://git-lfs"
_HUB_FOLDER = "onnx"
# `optimize` writes this into each version that it makes.
REPORT_FILE = "optimize-report.json"
# Any text in these can reach callers.
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SHOWN_FILES = ("labels.txt", "chat_template.jinja", TOOL_TEMPLATE)
_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors|gguf)|(pytorch|tf|flax)_model[\w-]*\.(bin|h5|msgpack)"
)


def local_path(uri: str) -> str:
    if uri.startswith("file://"):
        return urllib.parse.unquote(uri.removeprefix("file://"))
    if "://" in uri:
        raise LoadError(f"parameters.uri: expected a local path, got {uri!r}")
    return uri


def onnx_files(folder: Path, filename: str | None = None) -> list[Path]:
    """Returns the `.onnx` files of a folder or, as on Hugging Face, of its `onnx`
    folder.

    Given a `filename`, only that one counts, whatever its suffix.
    """
    if filename:
        return [folder / filename] if (folder / filename).exists() else []
    for candidate in (folder, folder / _HUB_FOLDER):
        files = [
            path
            for path in (sorted(candidate.iterdir()) if candidate.is_dir() else [])
            if path.suffix.lower() == ".onnx" and not path.name.startswith(".")
        ]
        if files:
            return files
    return []


def is_openvino_ir(path: Path) -> bool:
    pair = (path.with_suffix(".xml"), path.with_suffix(".bin")) if path.name else ()
    return path in pair and all(file.exists() for file in pair)


def other_weights(names: Iterable[str]) -> list[str]:
    return sorted(filter(_OTHER_WEIGHTS.fullmatch, names))


def unconverted(folder: Path) -> LoadError | None:
    """Returns the error for a folder whose model is in another framework's format."""
    weights = other_weights(os.listdir(folder))
    if not weights or onnx_files(folder):
        return None
    # Optimum reads neither GGUF nor weights without transformers' config.
    advice = "Use an ONNX conversion of the model"
    if (folder / "config.json").exists() and not weights[0].endswith(".gguf"):
        advice = f"Try `optimum-cli export onnx --model {folder} --task TASK FOLDER`"
        if any(name.endswith(".safetensors") for name in weights):
            advice = (
                f"`mlserver-onnx-openvino pull {folder} --output FOLDER` converts it, "
                "and so does `serve`"
            )
    return LoadError(f"{folder} holds {weights[0]} and no ONNX file. {advice}")


def find_model_files(path: Path, filename: str | None = None) -> tuple[Path, ...]:
    """Chooses like `choose_files`, and checks that the files can be ONNX models."""
    try:
        files = choose_files(path, filename)
        for file in files:
            if is_openvino_ir(file):
                raise _not_onnx(file)
            refuse_placeholder(file)
    except FileNotFoundError as error:
        raise LoadError(
            f"{error.filename} does not exist: point parameters.uri at an .onnx file "
            "or at the folder that holds it"
        ) from None
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None
    return files


def refuse_placeholder(file: Path) -> None:
    """Raise if the file is empty, or is a Git LFS pointer in place of its content."""
    with _regular(file).open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise LoadError(f"{file} is a Git LFS pointer: run `git lfs pull` to fetch it")
    if not start:
        raise LoadError(f"{file} is empty: copy or export it again")


def choose_files(path: Path, filename: str | None = None) -> tuple[Path, ...]:
    """Returns the ONNX file that a file or a folder stands for, or the parts of an
    export.
    """
    if not path.is_dir():
        return (path,)
    if not filename:
        return _choose(path)
    if not onnx_files(path, filename):
        raise LoadError(
            f"{path} has no {filename}, the default_model_filename in config.pbtxt"
        )
    return choose_files(path / filename)


def choose_among(files: Sequence[Path]) -> tuple[Path, ...]:
    """Chooses by name an export's parts, or one file, or none if that is unclear."""
    usual = next((file for file in files if file.name == "model.onnx"), None)
    one = usual or plain_variant(files)
    return export_parts(files) or ((one,) if one else ())


def _choose(folder: Path) -> tuple[Path, ...]:
    candidates = onnx_files(folder)
    if candidates:
        if chosen := choose_among(candidates):
            # Triton keeps a model with external data in a folder of this name.
            return chosen if len(chosen) > 1 else choose_files(chosen[0])
        raise LoadError(
            f"{folder} holds several models, {listed(f.name for f in candidates)}: "
            "name one model.onnx, or point parameters.uri at it"
        )
    if ir := max(filter(is_openvino_ir, folder.iterdir()), default=None):
        raise _not_onnx(ir)
    if error := unconverted(folder):
        raise error
    if versions := version_folders(folder):
        raise LoadError(
            f"{folder} holds only the versions {listed(v.name for v in versions)}, "
            "and none that the settings allow has an ONNX file"
        )
    raise LoadError(f"{folder} holds no .onnx file: add one, or set parameters.uri")


def _not_onnx(file: Path) -> LoadError:
    return LoadError(
        f"{file} is OpenVINO IR: export the original model to ONNX instead"
    )


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    # Where labels.txt, tokenizer.json and a pipeline's module may lie, nearest first.
    folders: tuple[Path, ...]
    # All ONNX files of a model that has several. `model` is then the first.
    parts: tuple[Path, ...] = ()

    @classmethod
    def locate(
        cls,
        uri: Path,
        version: str | None = None,
        home: Path | None = None,
        filename: str | None = None,
    ) -> "ModelFiles":
        """`home` is the folder of the model's settings file, if it has one."""
        if version and (uri / version).is_dir() and not onnx_files(uri, filename):
            uri = uri / version
        model, *others = find_model_files(uri, filename)
        folders = [model.parent]
        if model.parent.name == _HUB_FOLDER or model.parent.parent == uri:
            folders.append(folders[-1].parent)
        if folders[-1].name == version:
            folders.append(folders[-1].parent)
        if home:
            folders.append(home)
        for name in _SHOWN_FILES:
            for file in (folder / name for folder in folders):
                refuse_outside_link(file, folders, model)
        parts = (model, *others) if others else ()
        return cls(model, tuple(dict.fromkeys(folders)), parts)


def read_text(path: Path, newline: str | None = None) -> str:
    """Reads a file in UTF-8 or UTF-16, with or without a BOM."""
    data = _regular(path).read_bytes()
    try:
        return io.TextIOWrapper(
            io.BytesIO(data), json.detect_encoding(data), newline=newline
        ).read()
    except UnicodeError:
        raise LoadError(f"{path} is not UTF-8 text: save it as that") from None


def _regular(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    return path
