"""One version of one model, as it lies on disk."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlserver import ModelSettings
from mlserver.settings import ModelParameters
from pydantic import ValidationError

from ..config.files import TOOL_TEMPLATE
from ..config.settings_files import (
    OUR_RUNTIME,
    SETTINGS_FILE,
    Values,
    is_for_us,
    merged,
    parameter,
)
from ..config.triton.model_config import TritonConfig
from ..config.versions import is_scratch
from ..core.errors import LoadError
from ..core.paths import real
from ..core.stamps import Stamp, stamp_of
from ..core.tensors import listed
from ..core.validation import describe_invalid
from ..loading.settings_keys import refuse_misplaced_keys

_UNREAD_SUFFIXES = (".log", ".out", ".md", ".pyc", ".pbtxt")
_MAX_DEPTH = 4
_TASK_FILES = (
    *("labels.txt", "*config.json", "config_sentence_transformers.json"),
    *("modules.json", "tokenizer.json", "[0-9]_*/config.json"),
    *("chat_template.*", "special_tokens_map.json", "added_tokens.json"),
    *("*.spm", "*vocab.json", TOOL_TEMPLATE),
)


@dataclass(frozen=True)
class Entry:
    name: str
    version: str | None
    # The file or folder that holds the model, and the folder of its settings.
    location: Path
    home: Path
    values: Values
    # Why the entry cannot be loaded, if that shows before any attempt.
    problem: str | None = None
    # If this is false, the server starts even though the entry cannot be loaded.
    stops_start: bool = True
    config: TritonConfig | None = None

    @property
    def is_ours(self) -> bool:
        return is_for_us(self.values)

    @property
    def filename(self) -> str | None:
        return self.config.filename if self.config else None

    def settings(self) -> ModelSettings:
        if self.problem:
            raise LoadError(self.problem)
        source = self.home / SETTINGS_FILE
        values = {**self.values, "name": self.name, "_source": str(source)}
        if self.is_ours:
            refuse_misplaced_keys(self.values, source)
            # Whatever is left out here, MLServer fills from the environment, where
            # KServe has put the root folder as every model's uri.
            location = {"uri": str(self.location), "version": self.version}
            values = merged(values, {"implementation": OUR_RUNTIME})
            values["parameters"] = (values.get("parameters") or {}) | location
        try:
            settings = ModelSettings.model_validate(values)
        except ValidationError as error:
            raise LoadError(f"{source}: {describe_invalid(error)}") from None
        settings.parameters = settings.parameters or ModelParameters()
        settings.parameters.uri = settings.parameters.uri or str(self.home)
        return settings

    @cached_property
    def fingerprint(self) -> int:
        """A hash of the settings and file stamps. When it changes, a reload is due."""
        # The policy decides which versions are loaded, not how.
        values = merged(self.values, {"parameters": {"extra": {"versions": None}}})
        text = json.dumps(values, sort_keys=True) + repr(self.config)
        stamps = frozenset(self.stamps.items())
        return hash((text, self.problem, real(self._folder), stamps))

    def changes_since(self, earlier: "Entry") -> str:
        """Describes what has changed since the earlier entry."""
        differing = self.stamps.items() ^ earlier.stamps.items()
        names = sorted({os.path.relpath(path, self.home) for path, _ in differing})
        return f"the files {listed(names)}" if names else "its settings or its place"

    @cached_property
    def _folder(self) -> Path:
        return self.location if os.path.isdir(self.location) else self.location.parent

    @cached_property
    def stamps(self) -> dict[Path, Stamp]:
        """The stamps of the files that decide the model's answers."""
        extra = parameter(self.values, "extra") or {}
        folder = self._folder
        files = set(_files(folder, _MAX_DEPTH if folder.name == self.version else 0))
        shared = (
            {self.home, folder.parent}
            if folder.name in (self.version, "onnx")
            else {self.home}
        )
        for holder in shared | {folder}:
            files.update(_files(holder, 0) if extra.get("pipeline") else [])
            files.update(task_files(holder))
        return dict(_stamps(files))


def _files(folder: Path, depth: int) -> Iterator[Path]:
    """Yields a folder's files.

    Below `depth`, it enters only ONNX folders and Python packages.
    """
    with contextlib.suppress(OSError, ValueError):
        for child in folder.iterdir():
            if is_scratch(child.name) or child.name.endswith(_UNREAD_SUFFIXES):
                continue
            if not child.is_dir():
                if child.name not in (SETTINGS_FILE, "settings.json"):
                    yield child
            elif depth > -_MAX_DEPTH and (
                depth > 0
                or child.name.endswith("onnx")
                or (child / "__init__.py").exists()
            ):
                yield from _files(child, depth - 1)


def task_files(folder: Path) -> Iterator[Path]:
    """Yields the files that give a model its labels or its task."""
    for pattern in _TASK_FILES:
        with contextlib.suppress(OSError):
            yield from folder.glob(pattern)


def _stamps(files: set[Path]) -> Iterator[tuple[Path, Stamp]]:
    # Skip the server's own log. If it lay beside the model, each load would change the
    # fingerprint and so cause the next.
    logs = []
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            logs.append(os.fstat(stream))
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            if not any(os.path.samestat(status, log) for log in logs):
                yield file, stamp_of(file, status)
