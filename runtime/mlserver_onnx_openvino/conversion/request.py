"""The request to the child process that converts a model."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.tensors import Tensors

# The converted graphs are written to this folder, under their own names.
GRAPHS = "graphs"


class Change(enum.StrEnum):
    FUSED = "fused"
    DYNAMIC_INT8 = "dynamic INT8"
    STATIC_INT8 = "static INT8"
    INT8_WEIGHTS = "8-bit weights"
    INT4_WEIGHTS = "4-bit weights"
    # This one writes nothing, and finds the layers that INT8 harms most.
    SENSITIVITY = "sensitivity"


# The keys are the values of `--weights`.
WEIGHTS = {"int8": Change.INT8_WEIGHTS, "int4": Change.INT4_WEIGHTS}
BITS = {Change.INT8_WEIGHTS: 8, Change.INT4_WEIGHTS: 4}


@dataclass(frozen=True)
class ConvertRequest:
    change: Change
    files: Sequence[Path]
    # These are sample inputs, for a model that has only one graph.
    calibration: Sequence[Tensors] = ()
    # These layers stay in float.
    spared: Sequence[str] = ()
    # The settings ask for that provider.
    for_openvino: bool = False
