"""Finding a model's ONNX file, and the files that go with it."""

import json
import os
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .errors import LoadError
from .exports import export_parts
from .tensors import listed
from .versions import version_folders

_LFS_POINTER = b"version https://git-lfs"
_HUB_FOLDER = "onnx"


def local_path(uri: str) -> str:
    if uri.startswith("file://"):
        return urllib.parse.unquote(uri.removeprefix("file://"))
    if "://" in uri:
        raise LoadError(f"parameters.uri: expected a local path, got {uri!r}")
    return uri


def onnx_files(folder: Path) -> list[Path]:
    """The `.onnx` files of a folder or, as on Hugging Face, of its `onnx` folder."""
    for place in (folder, folder / _HUB_FOLDER):
        found = [
            path
            for path in (sorted(place.iterdir()) if place.is_dir() else [])
            if path.suffix.lower() == ".onnx" and not path.name.startswith(".")
        ]
        if found:
            return found
    return []


def is_openvino_ir(path: Path) -> bool:
    return path.suffix == ".xml" and path.with_suffix(".bin").exists()


def find_model_files(path: Path) -> tuple[Path, ...]:
    """The ONNX file that a file or a folder stands for, or the parts of an export."""
    try:
        files = _choose(path) if path.is_dir() else (path,)
        for file in files:
            as_ir = file.with_suffix(".xml")
            if file.suffix in (".xml", ".bin") and is_openvino_ir(as_ir):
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
    with file.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise LoadError(f"{file} is a Git LFS pointer: run `git lfs pull` to fetch it")
    if not start:
        raise LoadError(f"{file} is empty: copy or export it again")


def _choose(folder: Path) -> tuple[Path, ...]:
    candidates = onnx_files(folder)
    if parts := export_parts(candidates):
        return parts
    for file in candidates:
        if file.name == "model.onnx" or len(candidates) == 1:
            return (file,)
    if candidates:
        raise LoadError(
            f"{folder} holds several models, {listed(f.name for f in candidates)}: "
            "name one model.onnx, or point parameters.uri at it"
        )
    if ir := next(filter(is_openvino_ir, folder.iterdir()), None):
        raise _not_onnx(ir)
    if version_folders(folder):
        raise LoadError(
            f"{folder} holds only version folders. To serve them, add this line to "
            'settings.json: "model_repository_implementation": '
            '"mlserver_onnx_openvino.VersionedRepository"'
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
        cls, uri: Path, version: str | None = None, home: Path | None = None
    ) -> "ModelFiles":
        """`home` is the folder of the model's settings file, if it has one."""
        if version and (uri / version).is_dir() and not onnx_files(uri):
            uri = uri / version
        model, *others = find_model_files(uri)
        folders = [model.parent]
        if folders[-1].name == _HUB_FOLDER:
            folders.append(folders[-1].parent)
        if folders[-1].name == version:
            folders.append(folders[-1].parent)
        folders += [home] if home else []
        parts = (model, *others) if others else ()
        return cls(model, tuple(dict.fromkeys(folders)), parts)


class Stamp(NamedTuple):
    """Changes whenever a file's contents do."""

    size: int
    modified: int
    changed: int


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with a BOM or without."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))
