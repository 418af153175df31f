"""Turns the targets on the command line into one folder that a server can watch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config.settings_files import SETTINGS_FILE, read_settings
from ...core.errors import LoadError
from ...model_store.hub_cache import model_name
from ...model_store.scan import FolderScan
from ..pull.command import fetch
from ..pull.selection import HUB_NAME


def root_for(
    targets: Sequence[str], scratch: Path, revision: str | None, graphs: Sequence[str]
) -> Path:
    """Returns that folder.

    A single path is served where it is. Other targets get links in `scratch`.
    """
    paths = [Path(os.path.abspath(target)) for target in targets]
    for target, path in zip(targets, paths, strict=True):
        # If the first part names a folder here, a misspelt path is likelier than a hub
        # name.
        is_name = HUB_NAME.fullmatch(target) and not path.parent.exists()
        if not (path.exists() or is_name):
            raise LoadError(
                f"{target} does not exist. Expected a folder, an .onnx file, or a name "
                "on the hub such as Xenova/all-MiniLM-L6-v2"
            )
    if (revision or graphs) and sum(not path.exists() for path in paths) != 1:
        raise LoadError(
            "--revision and --file need exactly one hub name among the targets. To "
            "serve one graph of a folder, name its file as the target"
        )
    if len(paths) == 1 and paths[0].exists():
        return paths[0]
    for target, path in zip(targets, paths, strict=True):
        home = scratch / (path.stem if path.is_file() else model_name(path))
        if os.path.lexists(home):
            raise LoadError(f"two targets would both be named {home.name!r}")
        if path.is_dir():
            if any(
                entry.home != path for entry in FolderScan(path, read_settings).entries
            ):
                raise LoadError(
                    f"{target} is a repository, so it must be the only target"
                )
            home.symlink_to(path)
            continue
        home.mkdir()
        if path.exists():
            parameters: dict[str, Any] = {"uri": str(path)}
        else:
            parameters = {"extra": {"aliases": [target]}}
            for name, file in fetch(target, revision, graphs).items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).symlink_to(file)
        (home / SETTINGS_FILE).write_text(json.dumps({"parameters": parameters}))
    return scratch
