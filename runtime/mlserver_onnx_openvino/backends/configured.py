"""Gives a model the shapes and the labels that its `config.pbtxt` declares."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Mapping
from dataclasses import replace

from ..config.labels import width_of
from ..config.model_info import ModelKind
from ..config.triton.model_config import DeclaredTensor, Shape, TritonConfig
from ..core.errors import InvalidRequest, LoadError, RequestError
from ..core.logs import logger, printable
from ..core.messages import InferRequest, InferResult, Statistics
from ..core.tensors import Array, Signature, Tensors, TensorSpec, fits, listed
from .base import Backend

# For a tensor's name, this has the shape that callers see and the graph's shape.
_Reshapes = dict[str, tuple[Shape, Shape]]


class ConfiguredBackend(Backend):
    """Wraps another backend, in the process that has the model's handle.

    The file describes the graph, so a request for a pipeline passes through unchanged.
    """

    def __init__(self, name: str, inner: Backend, config: TritonConfig) -> None:
        self._name = name
        self.inner = inner
        self._config = config
        self._inputs: _Reshapes = {}
        self._outputs: _Reshapes = {}
        info = inner.info
        graph = inner.info.graph_signature
        for side, specs, declared in (
            ("input", graph.all_inputs, config.inputs),
            ("output", graph.outputs, config.outputs),
        ):
            for unknown in declared.keys() - {spec.name for spec in specs}:
                self._warn(f"the graph has no {side} {unknown!r}")
        outer = replace(
            graph,
            inputs=tuple(self._outer("input", graph.inputs)),
            optional_inputs=tuple(self._outer("input", graph.optional_inputs)),
            outputs=tuple(self._outer("output", self._listed(graph.outputs))),
        )
        self._has_pipeline = info.task is not None
        labels = self._labels(outer) or info.graph_labels
        signature = info.signature if self._has_pipeline else outer
        if signature.outputs == graph.outputs:  # A pipeline may pass them on.
            signature = replace(signature, outputs=self._listed(graph.outputs))
        self.info = replace(
            info,
            signature=signature,
            graph_signature=outer,
            labels=info.labels if self._has_pipeline else labels,
            graph_labels=labels,
            config=config,
        )

    def problem(self) -> str | None:
        return self.inner.problem()

    def around(self, inner: Backend) -> "ConfiguredBackend":
        """Returns a copy that wraps another backend of the same model."""
        other = copy.copy(self)
        other.inner = inner
        return other

    def fall_back(self, reason: str) -> None:
        self.inner.fall_back(reason)

    def statistics(self) -> Statistics:
        return self.inner.statistics()

    async def close(self) -> None:
        await self.inner.close()

    def infer(self, request: InferRequest) -> Awaitable[InferResult]:
        if self._needs_reshaping(request):
            return self._infer_reshaped(request)
        return self.inner.infer(request)

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        if self._needs_reshaping(request):
            return super().stream(request)
        return self.inner.stream(request)

    def _needs_reshaping(self, request: InferRequest) -> bool:
        is_for_graph = request.raw or not self._has_pipeline
        return is_for_graph and bool(self._inputs or self._outputs)

    def reshape_inputs(self, inputs: Tensors) -> None:
        for name in self._inputs.keys() & inputs.keys():
            array = inputs[name]
            (outer, inner) = self._inputs[name]
            if fits(outer, array.shape):
                inputs[name] = _reshaped(array, outer, inner)
            elif not fits(inner, array.shape):
                raise InvalidRequest(
                    f"input {name!r} of model {self._name!r}: expected shape "
                    f"{list(outer)}, got {list(array.shape)}"
                )

    async def _infer_reshaped(self, request: InferRequest) -> InferResult:
        self.reshape_inputs(request.inputs)
        result = await self.inner.infer(request)
        for name, (outer, inner) in self._outputs.items():
            if not fits(inner, (array := result.outputs[name]).shape):
                raise RequestError(
                    f"output {name!r}: the `reshape` in config.pbtxt expects shape "
                    f"{list(inner)}, but the model gave {list(array.shape)}"
                )
            result.outputs[name] = _reshaped(array, inner, outer)
        return result

    def _listed(self, outputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        """As in Triton, a file that lists outputs hides the others from callers."""
        declared = self._config.outputs
        visible = tuple(
            spec for spec in outputs if spec.name in declared or not declared
        )
        if not visible and self.inner.info.kind is ModelKind.GENERATOR:
            return outputs  # The file describes the export, which a generator hides.
        if not visible:
            raise LoadError(
                f"config.pbtxt lists the outputs {listed(declared)}, but the graph has "
                f"{listed(spec.name for spec in outputs)}"
            )
        return visible

    def _outer(self, side: str, specs: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
        """Yields the tensors as callers see them, and records those that need a
        reshape.
        """
        declared = self._config.inputs if side == "input" else self._config.outputs
        for spec in specs:
            outer, inner = self._shapes(side, spec, declared)
            if outer is not None and inner is not None:
                reshapes = self._inputs if side == "input" else self._outputs
                reshapes[spec.name] = outer, inner
            yield spec if outer is None else TensorSpec(spec.name, spec.datatype, outer)

    def _shapes(
        self, side: str, spec: TensorSpec, tensors: Mapping[str, DeclaredTensor]
    ) -> tuple[Shape | None, Shape | None]:
        """Returns the shape that callers see, and the graph's shape if that differs."""
        if (declared := tensors.get(spec.name)) is None:
            return None, None
        place = f"{side} {spec.name!r}"
        outer = declared.shape
        inner = declared.inner_shape
        if declared.datatype not in (None, spec.datatype):
            self._warn(f"{place} is {spec.datatype}, not {declared.datatype}")
        if declared.is_optional and spec in self.inner.info.graph_signature.inputs:
            self._warn(
                f"{place} cannot be optional, as the graph has no default for it"
            )
        if outer is None or spec.shape is None:
            return outer, inner
        if inner is None and (outer, tuple(spec.shape)) == ((1,), ()):
            inner = ()  # The file has no way to declare a scalar.
        if inner is None and _may_be_equal(outer, tuple(spec.shape)):
            # A fixed size wins over a free one.
            return tuple(map(max, outer, spec.shape)), None
        if inner is not None and _may_be_equal(inner, tuple(spec.shape)):
            return outer, inner
        wrong = list(outer if inner is None else inner)
        self._warn(f"{place} has shape {list(spec.shape)}, not {wrong}")
        return None, None

    def _labels(self, signature: Signature) -> dict[str, tuple[str, ...]]:
        labels = {}
        for spec in signature.outputs:
            declared = self._config.outputs.get(spec.name)
            if declared and declared.labels is not None:
                labels[spec.name] = declared.labels
                count = len(declared.labels)
                if (width := width_of(spec)) not in (None, count):
                    logger.warning(
                        "model %r: output %r has %d classes but %d labels. They are "
                        "counted from the first line, as in Triton",
                        *(self._name, spec.name, width, count),
                    )
        return labels

    def _warn(self, difference: str) -> None:
        logger.warning(
            "model %r does not fit its config.pbtxt, and the graph decides: %s",
            self._name,
            printable(difference),
        )


def _may_be_equal(first: Shape, second: Shape) -> bool:
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in pairs)


def _reshaped(array: Array, old: Shape, new: Shape) -> Array:
    """The free dimensions keep their sizes and their order."""
    free = (
        size for size, declared in zip(array.shape, old, strict=True) if declared == -1
    )
    return array.reshape([next(free) if size == -1 else size for size in new])
