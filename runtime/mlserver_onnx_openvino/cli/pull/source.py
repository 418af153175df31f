"""What `pull` is asked for, and what it needs of a place that has a model's files."""

import abc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...conversion.request import BITS, WEIGHTS
from ...core.errors import LoadError
from .selection import HUB_NAME

# For each name in the model's folder, the file that it stands for.
Files = dict[str, Path]


@dataclass(frozen=True)
class PullRequest:
    # A name on the hub, or a local path.
    target: str
    revision: str | None = None
    graph_files: Sequence[str] = ()
    # The value of `--weights`.
    weights: str | None = None
    # The model is to be loaded on this machine, so it must fit its memory.
    is_loaded_here: bool = False

    @property
    def bits(self) -> int | None:
        return BITS[WEIGHTS[self.weights]] if self.weights else None

    def local_path(self) -> Path | None:
        """Returns the target's path, or None if it is a name on the hub."""
        path = Path(os.path.abspath(self.target))
        if path.exists():
            return path
        # If the first part names a folder here, a misspelt path is likelier than a hub
        # name.
        if HUB_NAME.fullmatch(self.target) and not path.parent.exists():
            return None
        raise LoadError(
            f"{self.target} does not exist. Expected a folder, an .onnx file, or a "
            "name on the hub such as Xenova/all-MiniLM-L6-v2"
        )


class Source(abc.ABC):
    """A repository on the hub, or a local folder."""

    # This is its name in messages.
    name: str
    # The paths of all its files, relative to its root.
    names: list[str]

    @abc.abstractmethod
    def fetch(self, names: Sequence[str]) -> Path:
        """Returns a folder that has at least these files."""

    @abc.abstractmethod
    def home(self) -> Path:
        """Returns the folder for its conversions."""

    @abc.abstractmethod
    def version(self) -> str:
        """Returns a text that changes with its files. Call `fetch` first."""

    @abc.abstractmethod
    def require_unchanged(self) -> None:
        """Raises `LoadError` if its files are no longer those of `version`."""
