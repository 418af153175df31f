"""Has a child process write one form of a model."""

import enum
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import LoadError
from ..core.processes import describe_exit, run_child
from ..core.tensors import Tensors

ORDER_FILE, RESULT_FILE = "order.pickle", "result.pickle"
# The converted graphs are written to this folder, under their own names.
GRAPHS = "graphs"


class Change(enum.StrEnum):
    FUSED = "fused"
    DYNAMIC_INT8 = "dynamic INT8"
    STATIC_INT8 = "static INT8"
    # This one writes nothing, and finds the layers that INT8 harms most.
    SENSITIVITY = "sensitivity"


@dataclass(frozen=True)
class Order:
    change: Change
    files: Sequence[Path]
    # Inputs of the graph, for a model that has only one.
    calibration: Sequence[Tensors] = ()
    # The layers to leave in float.
    spared: Sequence[str] = ()


def convert(order: Order, folder: Path, cancelled: threading.Event) -> list[str]:
    """This blocks. For `SENSITIVITY`, it returns the layers, most sensitive first."""
    (folder / GRAPHS).mkdir(parents=True)
    (folder / ORDER_FILE).write_bytes(pickle.dumps(order))
    ended = run_child(str(__package__), folder, cancelled)
    if not (folder / RESULT_FILE).exists():
        raise LoadError(f"the converter {describe_exit(ended.code)} {ended.last_line}")
    result: list[str] | LoadError = pickle.loads((folder / RESULT_FILE).read_bytes())
    if isinstance(result, LoadError):
        raise result
    return result
