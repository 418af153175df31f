"""Runs the steps of a user's pipeline, and checks what they return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core import strings
from ...core.errors import InvalidRequest, LoadError, RequestError, as_request_error
from ...core.messages import InferRequest
from ...core.tensors import Signature, Tensors, TensorSpec
from ..base import GraphTask, TaskModel
from .pipeline import Pipeline


@dataclass
class _Item:
    inputs: Tensors
    parameters: Mapping[str, Any]


class CustomTask(GraphTask):
    """A request is one item. The pipeline's steps are its `collate` and `split`."""

    def __init__(self, pipeline: Pipeline, model: TaskModel) -> None:
        graph = model.plan.signature
        self._pipeline = pipeline
        self._model = model.name
        self._graph = graph
        self._name = type(pipeline).__name__
        pipeline.graph_inputs = graph.inputs
        pipeline.graph_outputs = graph.outputs
        pipeline.folders = model.folders
        pipeline.load()
        self._signature = Signature(
            self._specs("inputs", pipeline.inputs, graph.inputs),
            self._specs("outputs", pipeline.outputs, graph.outputs),
            graph.optional_inputs if pipeline.inputs is None else (),
            enforces_dimension_names=pipeline.inputs is not None,
        )

    @property
    def signature(self) -> Signature:
        return self._signature

    @property
    def parameter_names(self) -> None:
        return None

    def is_quick(self, request: InferRequest) -> bool:
        return True

    def preprocess(self, request: InferRequest, parameters: Any) -> list[_Item]:
        return [_Item(request.inputs, request.parameters)]

    def postprocess(
        self, results: Sequence[Tensors], request: InferRequest, parameters: Any
    ) -> Tensors:
        return results[0]

    def _specs(
        self,
        side: str,
        declared: Sequence[TensorSpec] | None,
        from_graph: tuple[TensorSpec, ...],
    ) -> tuple[TensorSpec, ...]:
        if declared is None:
            return from_graph
        if not (declared and all(isinstance(spec, TensorSpec) for spec in declared)):
            raise LoadError(
                f"pipeline {self._name}: expected a list of TensorSpec as {side}"
            )
        return tuple(declared)

    def collate(self, items: Sequence[_Item]) -> Tensors:
        (item,) = items
        prepared = self._step(self._pipeline.preprocess, item.inputs, item.parameters)
        try:
            self._graph.check(prepared, self._model)
        except InvalidRequest as error:
            raise RequestError(
                f"{self._name}.preprocess does not fit the graph: {error}"
            ) from None
        item.inputs = prepared
        return prepared

    def split(self, outputs: Tensors, items: Sequence[_Item]) -> list[Tensors]:
        (item,) = items
        step = self._pipeline.postprocess
        finished = self._step(step, outputs, item.inputs, item.parameters)
        for spec in self.signature.outputs:
            array = finished.get(spec.name)
            if array is None:
                problem: str | None = "it is missing"
            else:
                # Only declared outputs are checked: a graph's shapes may be wrong.
                problem = spec.mismatch(array) if self._pipeline.outputs else None
            if problem:
                raise RequestError(
                    f"output {spec.name!r} of {self._name}.postprocess: {problem}"
                )
        return [{spec.name: finished[spec.name] for spec in self.signature.outputs}]

    def _step(self, step: Callable[..., Tensors], *arguments: Any) -> Tensors:
        try:
            arrays = {
                name: _as_array(value) for name, value in step(*arguments).items()
            }
            return strings.to_bytes(arrays)
        except (Exception, SystemExit) as error:
            raise as_request_error(error, f"{self._name}.{step.__name__}") from None


def _as_array(value: Any) -> Any:
    array = np.asarray(value)
    # numpy's own string types drop trailing zero bytes.
    return np.array(value, object) if array.dtype.kind in "SU" else array
