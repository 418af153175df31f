"""Digests everything that could change the result of a model's verification."""

import contextlib
import functools
import hashlib
import importlib.metadata
import itertools
import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from blake3 import blake3

from ..config.files import REPORT_FILE, ModelFiles, other_weights
from ..config.hub import piper
from ..core.errors import LoadError
from ..core.paths import refuse_outside_link
from ..core.resources import cpu_flags, cpu_name
from ..engine.sessions import has_openvino
from .kinds import Inspection, may_have_task
from .snapshot import files_below

_LIBRARIES = (
    *("onnxruntime", "onnxruntime-openvino", "openvino", "onnx", "numpy", "protobuf"),
    *("pydantic", "tokenizers", "sentencepiece", "jinja2", "llguidance"),
)
# These choose the providers' libraries and kernels.
_VARIABLES = ("ORT_", "OV_", "ONEDNN_", "DNNL_", "MLAS_", "LD_")
# No file that describes a model is larger than this. For a larger file, only its size
# counts.
_LARGEST_READ_BYTES = 128 << 20
_MAX_FILES = 5000


class CacheKey:
    """The key of a model's entry. Making it reads the model's files, and so it blocks.

    It contains no path, so a model that has been moved or copied has the same key.
    """

    def __init__(self, job: Inspection, files: ModelFiles) -> None:
        self.graph = files.model
        graphs = files.parts or (files.model,)
        self.pipeline = job.pipeline
        self.threads = job.request.tuning.threads
        has_task = may_have_task(job.pipeline, files)
        other_files: dict[tuple[int, str], Path] = {}
        self._before = {graph: _status(graph) for graph in graphs}
        for number, top in enumerate(files.folders):
            paths = list(itertools.islice(files_below(top), _MAX_FILES))
            if has_task and len(paths) == _MAX_FILES:
                raise LoadError(f"{top} has too many files to read them all")
            self._before |= {path: _status(path) for path in paths}
            other_files |= {
                (number, str(path.relative_to(top))): path
                for path in paths
                if has_task and _may_describe(path, graphs)
            }
        if (report := files.model.parent / REPORT_FILE).exists():
            other_files[0, REPORT_FILE] = report
            self._before[report] = _status(report)
        self._read = [*graphs, *other_files.values()]
        self.text = _digest(
            environment(),
            replace(job.request, model=Path(), parts=()),
            job.pipeline,
            [(graph.name, file_digest(graph)) for graph in graphs],
            [(place, _contents_or_size(path)) for place, path in other_files.items()],
        )

    def of_weights(self, names: Iterable[str]) -> str:
        """The key's second part, for the external data that the graphs name."""
        paths = [self.graph.parent / name for name in sorted(names)]
        for path in paths:
            refuse_outside_link(path, [self.graph.parent], self.graph)
        digest = _digest([file_digest(path) for path in paths])
        if any(_status(p) != self._before.get(p) for p in [*self._read, *paths]):
            raise LoadError("the model's files changed while they were read")
        return digest


def _may_describe(path: Path, graphs: Iterable[Path]) -> bool:
    """Settings and weights are left out here, as the key covers those separately."""
    name = path.name.lower().removesuffix(piper.SUFFIX)
    is_weights = ".onnx" in name or other_weights([path.name])
    return not (is_weights or path in graphs or path.name == "model-settings.json")


def _status(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise LoadError(f"{path} is not a regular file")
    hasher: Any = blake3
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, hasher).hexdigest())


def _contents_or_size(path: Path) -> str | int:
    if (size := path.stat().st_size) <= _LARGEST_READ_BYTES:
        with contextlib.suppress(PermissionError):
            return file_digest(path)
    return size


def _digest(*values: object) -> str:
    return blake3(ascii(values).encode()).hexdigest(16)


@functools.cache
def environment() -> str:
    """Digests the installation.

    It covers our source, as an edited checkout keeps its version.
    """
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    package = Path(__file__).parents[1]
    source = sorted([*package.rglob("*.py"), *package.glob("native/*.so")])
    return _digest(
        blake3(b"".join(path.read_bytes() for path in source)).hexdigest(),
        versions,
        # With two builds of ONNX Runtime installed, the versions do not say which runs.
        has_openvino(),
        (sys.version, platform.machine(), platform.libc_ver()),
        (cpu_name(), cpu_flags()),
        sorted(pair for pair in os.environ.items() if pair[0].startswith(_VARIABLES)),
    )
