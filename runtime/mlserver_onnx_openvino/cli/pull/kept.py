"""The folders in which conversions are kept, so that each is made only once."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from ...core.errors import LoadError
from ...core.progress import readable_size
from .drafts import draft_in, publish

# Raise this whenever the conversions that are kept should be made again.
_FORMAT = 4
# A local folder's home has this file, with that folder's path in it.
_ORIGIN_FILE = "origin.txt"
_ELSEWHERE = "`list` and `rm` can free space, and HF_ASSETS_CACHE names another folder"


def assets_root() -> Path:
    """Our folder beside the hub's cache. It has a home for each model."""
    return Path(constants.HF_ASSETS_CACHE) / "mlserver-onnx-openvino"


def assets_of(name: str) -> Path:
    """Returns the home of a model on the hub."""
    return assets_root() / name.replace("/", "--")


def local_home(folder: Path) -> Path:
    """Returns the home of a local folder, and notes which folder that is."""
    home = assets_root() / f"local-{short_digest(folder)}"
    home.mkdir(parents=True, exist_ok=True)
    if not (home / _ORIGIN_FILE).exists():
        (home / _ORIGIN_FILE).write_bytes(os.fsencode(folder))
    return home


def model_in(home: Path) -> str:
    """Returns the hub name or the path that a home is for."""
    origin = home / _ORIGIN_FILE
    if origin.exists():
        return os.fsdecode(origin.read_bytes())
    return home.name.replace("--", "/")


def short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def kept(home: Path, version: str, form: str, write: Callable[[Path], None]) -> Path:
    """Returns the folder of one form of a model. If it is new, `write` fills it.

    The folder appears only once it is whole.
    """
    folder = home / f"{version}.{form}.{_FORMAT}"
    if folder.exists():
        return folder
    try:
        with draft_in(home) as draft:
            write(draft)
            # Another process may have been quicker.
            if not folder.exists():
                publish(draft, folder)
    except OSError as error:
        raise LoadError(
            f"cannot write to {home}: {error.strerror or error}. {_ELSEWHERE}"
        ) from None
    return folder


def require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise LoadError(
            f"its conversion needs {readable_size(size)} in {assets_root()}, and "
            f"{readable_size(free)} is free. {_ELSEWHERE}"
        )
