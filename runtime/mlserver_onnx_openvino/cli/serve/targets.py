"""Turns the targets on the command line into one folder that a server can watch."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...config.files import onnx_files
from ...config.settings_files import (
    SETTINGS_FILE,
    Values,
    is_for_us,
    merged,
    read_settings,
)
from ...core.errors import LoadError
from ...model_store.hub_cache import model_name
from ...model_store.scan import FolderScan
from ..pull.command import fetch
from ..pull.source import PullRequest

# A load refuses a link to such a file from another folder, so they are copied.
_COPIED = (".jinja", ".txt")


def root_for(requests: Sequence[PullRequest], scratch: Path) -> Path:
    """Returns that folder.

    A single path that needs no conversion is served where it is. Other targets get
    links in `scratch`.
    """
    paths = [request.local_path() for request in requests]
    if (requests[0].revision or requests[0].graph_files) and paths.count(None) != 1:
        raise LoadError(
            "--revision and --file need exactly one hub name among the targets. To "
            "serve one graph of a folder, name its file as the target"
        )
    if len(paths) == 1 and paths[0] and not _needs_conversion(paths[0], requests[0]):
        return paths[0]
    for request, path in zip(requests, paths, strict=True):
        home = scratch / _name_of(path or Path(request.target))
        if os.path.lexists(home):
            raise LoadError(f"two targets would both be named {home.name!r}")
        if path is None:
            aliases = {"extra": {"aliases": [request.target]}}
            _assemble(home, request, {"parameters": aliases})
        elif _needs_conversion(path, request):
            request = replace(request, revision=None, graph_files=())
            _assemble(home, request, _settings_in(path))
        elif path.is_file():
            home.mkdir()
            _write_settings(home, {"parameters": {"uri": str(path)}})
        elif any(e.home != path for e in FolderScan(path, read_settings).entries):
            raise LoadError(
                f"{request.target} is a repository, so it must be the only target"
            )
        else:
            home.symlink_to(path)
    return scratch


def draft_folder(target: str, scratch: Path) -> Path:
    """Returns the folder of `--draft-model`.

    No answer depends on its precision, so whatever needs converting gets 8 bits.
    """
    request = PullRequest(target, is_loaded_here=True)
    path = request.local_path()
    if path and not _needs_conversion(path, request):
        return path
    _assemble(scratch, replace(request, weights="int8"), {})
    return scratch


def _name_of(path: Path) -> str:
    return path.stem if path.is_file() else model_name(path)


def _needs_conversion(path: Path, request: PullRequest) -> bool:
    is_checkpoint = (path / "config.json").exists() and any(path.glob("*.safetensors"))
    if not request.weights:
        if not is_checkpoint or any(path.rglob("*.onnx")):
            return False
        return is_for_us(_settings_in(path))
    if not (is_checkpoint or path.is_file() or onnx_files(path)):
        raise LoadError(
            f"--weights needs one model's files, and {request.target} has none of its "
            "own. Name the folder of one version"
        )
    return True


def _settings_in(path: Path) -> Values:
    file = path / SETTINGS_FILE
    settings = read_settings(file) if file.exists() else {}
    return merged(settings, {"parameters": {"uri": None}})


def _assemble(home: Path, request: PullRequest, settings: Values) -> None:
    for name, file in fetch(request).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(_COPIED):
            shutil.copyfile(file, home / name)
        else:
            (home / name).symlink_to(file)
    _write_settings(home, settings)


def _write_settings(home: Path, settings: Values) -> None:
    (home / SETTINGS_FILE).write_text(json.dumps(settings))
