"""The names of a classifier's classes, and the outputs that they belong to."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.tensors import Labels, Signature, TensorSpec
from .files import read_text


def read_labels(folders: Sequence[Path]) -> Labels:
    """Returns the labels in the nearest labels.txt."""
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            return read_label_file(folder / "labels.txt")
    return ()


def read_label_file(path: Path) -> Labels:
    """It has one line for each class, in order."""
    text = read_text(path, newline="").rstrip("\r\n \t")
    # A CSV writer on Windows doubles the carriage return.
    lines = re.split(r"\r*\n|\r", text) if text else []
    # A label that is only a space is kept: a vocabulary of letters has one.
    return tuple(line.rstrip(" \t") or line for line in lines)


def width_of(spec: TensorSpec) -> int | None:
    """Returns how many classes an output scores in a row, if the graph shows it."""
    if spec.shape is None:
        return None
    sizes = spec.shape[1:] if len(spec.shape) > 1 else spec.shape
    return None if -1 in sizes else math.prod(sizes)


def labels_by_output(
    signature: Signature, from_file: Labels, from_graph: Mapping[str, Labels]
) -> dict[str, Labels]:
    """Returns the labels that may fit each output.

    A reply uses them only if they really do.
    """
    has_rows = bool(signature.inputs) and all(
        spec.shape and len(spec.shape) > 1 and spec.shape[0] == -1
        for spec in signature.inputs
    )
    labels = {}
    for spec in signature.outputs:
        # Such a vector has one value for each row, however many rows there happen to
        # be.
        is_per_row = has_rows and tuple(spec.shape or ()) == (-1,)
        if from_file and width_of(spec) in (len(from_file), None) and not is_per_row:
            labels[spec.name] = from_file
        elif spec.name in from_graph:
            labels[spec.name] = from_graph[spec.name]
    return labels


def mismatch(labels: Labels, width: int) -> str:
    return (
        f"labels.txt has {len(labels)} lines for {width} classes: it must have one "
        "line for each class, and no title"
    )
