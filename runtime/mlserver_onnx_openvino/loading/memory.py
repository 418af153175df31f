"""Works out the memory that a load needs, and refuses one that cannot fit."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..config.exports import files_to_read
from ..config.files import ModelFiles
from ..config.hub.model_config import read_config
from ..core.errors import LoadError
from ..core.messages import CPU
from ..core.progress import readable_size
from ..core.resources import free_memory, is_in_memory
from ..engine.tuning import Tuning

# This is for the model's process, its libraries and a first run.
_BASE_BYTES = 300_000_000


def file_bytes(files: ModelFiles) -> int:
    """The size of the model's graphs, and of external data that is named after them."""
    graphs = {graph.name for graph in files_to_read(files.parts) or [files.model]}
    data = tuple(graph + ending for graph in graphs for ending in ("_data", ".data"))
    try:
        return sum(
            path.stat().st_size
            for path in files.model.parent.iterdir()
            if path.name in graphs or path.name.startswith(data)
        )
    except OSError:
        return 0  # The load itself reports this.


def require_memory_to_load(files: ModelFiles, tuning: Tuning) -> None:
    size = file_bytes(files)
    if _generates(files):
        options = {"If its weights are in f32, `--weights int8`": size // 4}
        require_memory(size, options)
    elif tuning.use_openvino:
        # OpenVINO holds a compiled copy of the weights beside the original.
        require_memory(size, {f'The setting "providers": ["{CPU}"]': size}, copies=2)
    else:
        require_memory(size, {})


def require_memory(
    weight_bytes: int, options: Mapping[str, int], copies: int = 1
) -> None:
    """Raises `LoadError` unless that many copies of the weights fit.

    `options` has the size of the weights with each option that the error may advise.
    """
    # The needs of a small model are mostly those of Python, which vary too much to
    # tell.
    if weight_bytes < _BASE_BYTES:
        return
    # A load keeps its own copy of the weights in that folder.
    in_scratch = int(_is_scratch_in_memory())
    needed = _BASE_BYTES + weight_bytes * (copies + in_scratch)
    free = free_memory()
    if needed <= free:
        return
    advice = "Allow more memory, or take a smaller model"
    for option, size in options.items():
        if (smaller := _BASE_BYTES + size * (1 + in_scratch)) <= free:
            advice = f"{option} would need {readable_size(smaller)}"
            break
    if in_scratch:
        advice += ". A TMPDIR on a disk would halve the need, as this one is in memory"
    raise LoadError(
        f"it needs {readable_size(needed)} of memory, and {readable_size(free)} is "
        f"free. {advice}"
    )


def _is_scratch_in_memory() -> bool:
    try:
        return is_in_memory(Path(tempfile.gettempdir()))
    except OSError:
        # Without a folder to write to, a workspace is made in shared memory.
        return True


def _generates(files: ModelFiles) -> bool:
    # The task reports a broken config.json.
    with contextlib.suppress(LoadError):
        return bool(files.parts) or read_config(files.folders).is_decoder_only
    return False
