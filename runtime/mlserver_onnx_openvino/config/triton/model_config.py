"""What we take from a `config.pbtxt`, as plain values that can be pickled."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.tensors import Labels
from ..versions import is_plain_number, is_version

CONFIG_FILE = "config.pbtxt"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class DeclaredTensor:
    """An input or an output. Its shapes include any batch dimension."""

    # This is None if the file leaves the datatype to the graph.
    datatype: str | None
    shape: Shape | None
    # This is the shape in the graph, if `reshape` says that it differs.
    inner_shape: Shape | None = None
    is_optional: bool = False
    labels: Labels | None = None
    # Its shape has no batch dimension, so a classification ranks all its elements.
    is_unbatched: bool = False


@dataclass(frozen=True)
class EnsembleStep:
    model: str
    # None means the newest version.
    version: str | None
    # These map the names of the model's tensors to the names of the ensemble's.
    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class TritonConfig:
    path: Path
    # The field that names another backend than ours, if any. Nothing else is read then.
    other_backend: str | None = None
    filename: str | None = None
    has_version_policy: bool = False
    max_batch_size: int = 0
    # Defaults for `parameters.extra`.
    options: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, DeclaredTensor] = field(default_factory=dict)
    outputs: dict[str, DeclaredTensor] = field(default_factory=dict)
    label_files: tuple[str, ...] = ()
    # Each step comes after those whose outputs it takes.
    steps: tuple[EnsembleStep, ...] = ()
    # The fields that only tune Triton.
    ignored: tuple[str, ...] = ()
    # The whole file, as a serialised `ModelConfig`.
    message: bytes = b""

    def versions_among(self, folders: list[Path]) -> list[Path]:
        """Returns the folders that count as versions.

        Triton does not serve a folder such as `v2`. We do, unless a folder has a plain
        number or the config has a version policy.
        """
        plain = [folder for folder in folders if is_plain_number(folder.name)]
        return plain if plain or self.has_version_policy else folders


def find_config(home: Path, location: Path) -> Path | None:
    """Finds a model's config.pbtxt.

    `home` is the folder of the model's settings, and `location` is its file or folder.
    """
    folders = [home, location if location.is_dir() else location.parent]
    folders += [folder.parent for folder in folders if is_version(folder.name)]
    paths = (folder / CONFIG_FILE for folder in folders)
    return next((path for path in paths if path.exists() or path.is_symlink()), None)
