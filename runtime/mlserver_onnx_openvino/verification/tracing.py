"""Runs a graph on the CPU provider to see the shape of every tensor in it."""

import functools
from dataclasses import dataclass
from pathlib import Path

from onnx import helper

from ..core.tensors import Tensors
from ..engine.plan import CPU_GRAPH
from ..engine.sessions import ADDED, Session, open_for_inspection
from ..graph import storage
from ..graph.index import Graph

_TRACING_GRAPH = "tracing.onnx"
_SHAPE = f"{ADDED}shape_"


@dataclass(frozen=True)
class Trace:
    """One run's tensors, as far as they vary and are not inside a loop or branch."""

    shapes: dict[str, tuple[int, ...]]
    # These are the values of the scalars and vectors computed from shapes alone.
    values: Tensors


class Tracer:
    """Traces runs. It opens its session at the first call, as many graphs need none."""

    def __init__(self, graph: Graph, folder: Path, threads: int) -> None:
        self._graph = graph
        self._folder = folder
        self._threads = threads

    def __call__(self, inputs: Tensors) -> Trace:
        shapes = {}
        values = {}
        for name, array in self._session.run(inputs).items():
            if name.startswith(_SHAPE):
                shapes[name.removeprefix(_SHAPE)] = tuple(array.tolist())
            elif array.ndim < 2:
                values[name] = array
        return Trace(shapes, values)

    @functools.cached_property
    def _session(self) -> Session:
        # This graph has the traps, without which a run could kill the process.
        graph = self._graph
        model = storage.read(self._folder / CPU_GRAPH)
        del model.graph.output[:]
        del model.graph.value_info[:]
        results = [name for node in model.graph.node for name in node.output]
        for name in [*graph.inputs, *results]:
            if name not in graph.varying or name in graph.containers:
                continue
            model.graph.node.append(helper.make_node("Shape", [name], [_SHAPE + name]))
            model.graph.output.add(name=_SHAPE + name)
            if name not in graph.from_values and graph.rank(name) in (0, 1, None):
                model.graph.output.add(name=name)
        storage.save(model, self._folder / _TRACING_GRAPH)
        return open_for_inspection(self._folder / _TRACING_GRAPH, self._threads)
