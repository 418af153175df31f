"""Runs a pipeline's steps, and checks what they return against the signatures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core import strings
from ..core.errors import InvalidRequest, LoadError, RequestError, as_request_error
from ..core.files import ModelFiles
from ..core.tensors import Signature, Tensors, TensorSpec
from ..engine.plan import ExecutionPlan
from .base import Pipeline
from .common import BuiltIn, LoopTask, PictureTask
from .generation.base import Generator
from .loading import as_load_error
from .text_task import TextTask


class PipelineRunner:
    """Wraps a loaded `Pipeline`. Its steps block, so worker threads call them."""

    def __init__(
        self,
        pipeline: Pipeline,
        model: str,
        plan: ExecutionPlan,
        files: ModelFiles,
        is_detected: bool = False,
    ) -> None:
        graph = plan.signature
        self._pipeline, self._model, self._graph = pipeline, model, graph
        self._name = type(pipeline).__name__
        pipeline.graph_inputs, pipeline.graph_outputs = graph.inputs, graph.outputs
        pipeline.folders = files.folders
        own = pipeline if isinstance(pipeline, BuiltIn) else None
        if own:
            own.plan, own.is_detected = plan, is_detected
        with as_load_error(self._name):
            pipeline.load()
            optional = tuple(own.optional_inputs) if own else ()
            if pipeline.inputs is None:
                optional = graph.optional_inputs
            self.signature = Signature(
                self._specs("inputs", pipeline.inputs, graph.inputs),
                self._specs("outputs", pipeline.outputs, graph.outputs),
                optional,
                enforces_dimension_names=pipeline.inputs is not None,
            )
        # The outputs of ours are not scores in the order of the classes.
        self.is_built_in = own is not None
        self.max_length = own.max_length if own else None
        self.parameters = own.parameters if own else None
        self.picture_task = pipeline if isinstance(pipeline, PictureTask) else None
        self.loop_task = pipeline if isinstance(pipeline, LoopTask) else None
        # If one of these is set, it takes the place of `preprocess` and `postprocess`.
        self.text_task = pipeline if isinstance(pipeline, TextTask) else None
        self.generator = pipeline if isinstance(pipeline, Generator) else None

    def _specs(
        self,
        side: str,
        declared: Sequence[TensorSpec] | None,
        own: tuple[TensorSpec, ...],
    ) -> tuple[TensorSpec, ...]:
        if declared is None:
            return own
        if not (declared and all(isinstance(spec, TensorSpec) for spec in declared)):
            raise LoadError(
                f"pipeline {self._name}: expected a list of TensorSpec as {side}"
            )
        return tuple(declared)

    def preprocess(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        prepared = self._step(self._pipeline.preprocess, inputs, parameters)
        try:
            self._graph.check(prepared, self._model)
        except InvalidRequest as error:
            raise RequestError(
                f"{self._name}.preprocess does not fit the graph: {error}"
            ) from None
        return prepared

    def postprocess(
        self, outputs: Tensors, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Tensors:
        finished = self._step(self._pipeline.postprocess, outputs, inputs, parameters)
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
        return {spec.name: finished[spec.name] for spec in self.signature.outputs}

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
