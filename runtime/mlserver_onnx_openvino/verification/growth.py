"""Measures how the memory of a run grows with the size of its request."""

import math
from dataclasses import dataclass

from onnx import TensorProto, helper

from ..engine.sessions import RunFailure
from ..graph.index import Graph
from .probes import ProbeGenerator, Style
from .tracing import Tracer

# This is so large that a padded edge or a leading token does not blur the ratios.
_SIZE = 32
_MAX_ELEMENTS = 1 << 20
# When all sizes double, a tensor that has one of them twice grows twice as much as the
# inputs do.
_SUPERLINEAR = 1.8


@dataclass(frozen=True)
class Growth:
    # The bytes of the largest tensor, for each byte of the inputs.
    factor: float = 0.0
    # Some tensor grows faster than the inputs, as attention does with a text's length.
    is_superlinear: bool = False


def measure_growth(graph: Graph, generator: ProbeGenerator, tracer: Tracer) -> Growth:
    """Compares the tensors of two runs, the second with each free dimension doubled."""
    if generator.size is None or all(map(graph.is_static, graph.inputs)):
        return Growth()
    first = generator.size
    # A model may take only one row, or only certain sizes.
    for smaller, larger in [
        ((1, max(first, _SIZE)), (2, 2 * max(first, _SIZE))),
        ((1, first), (2, 2 * first)),
        ((1, first), (1, 2 * first)),
        ((first, first), (2 * first, 2 * first)),
        ((1, first), (2, first)),
    ]:
        shapes = generator.shapes(*smaller), generator.shapes(*larger)
        if shapes[0] == shapes[1] or sum(map(math.prod, shapes[1])) > _MAX_ELEMENTS:
            continue
        try:
            traces = [tracer(generator.inputs(s, Style.POSITIVE)) for s in shapes]
        except RunFailure:
            continue
        before, after = (_bytes(graph, trace.shapes) for trace in traces)
        if inputs := [name for name in graph.inputs if before.get(name)]:
            ratios = {name: after[name] / size for name, size in before.items() if size}
            input_ratio = max(ratios[name] for name in inputs)
            # A tensor that grows less than the inputs says nothing about large ones.
            largest = max(after[name] for name in ratios if ratios[name] >= input_ratio)
            return Growth(
                largest / sum(after[name] for name in inputs),
                max(ratios.values()) > _SUPERLINEAR * input_ratio,
            )
    return Growth()


def _bytes(graph: Graph, shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    def item_size(name: str) -> int:
        kind = graph.types.get(name, TensorProto.FLOAT)
        return helper.tensor_dtype_to_np_dtype(kind).itemsize

    return {name: math.prod(shape) * item_size(name) for name, shape in shapes.items()}
