"""Finds the conversions and the verified copies on disk, and the model of each."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...core.paths import real
from ...loading.cache import VerificationCache

_HUB_PREFIX = "models--"


@dataclass(frozen=True)
class Item:
    # A name on the hub, or a local path.
    model: str
    kind: str
    size: int
    remove: Callable[[], None]


def inventory() -> list[Item]:
    homes = _homes()
    items = [*_conversions(homes), *_verified_copies(homes)]
    return sorted(items, key=lambda item: (item.model, item.kind))


def _homes() -> dict[Path, str]:
    """Returns the model that each folder of conversions is for."""
    try:
        from ..pull.kept import assets_root, model_in
    except ImportError:
        # Without the hub's client, this installation has converted nothing.
        return {}
    return {real(home): model_in(home) for home in assets_root().glob("*/")}


def _conversions(homes: dict[Path, str]) -> Iterator[Item]:
    for home, model in homes.items():
        for folder in home.glob("*/"):
            kind = "unfinished conversion"
            if not folder.name.startswith("."):
                version, form, *_ = folder.name.split(".")
                kind = f"conversion, {form.partition('-')[0]}, of {version[:7]}"
            remove = functools.partial(shutil.rmtree, folder)
            yield Item(model, kind, _size_of(folder), remove)


def _verified_copies(homes: dict[Path, str]) -> Iterator[Item]:
    cache = VerificationCache.configured()
    for entry in cache.entries() if cache else ():
        graph = entry.model()
        model = _model_of(graph, homes) if graph else "unknown"
        yield Item(model, "verified copy", entry.size, entry.remove)


def _model_of(graph: Path, homes: dict[Path, str]) -> str:
    for folder in graph.parents:
        if folder in homes:
            return homes[folder]
        if folder.name.startswith(_HUB_PREFIX):
            return folder.name.removeprefix(_HUB_PREFIX).replace("--", "/")
    return str(graph.parent)


def _size_of(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.lstat().st_size
    return size
