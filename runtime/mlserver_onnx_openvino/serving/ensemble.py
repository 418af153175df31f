"""A model that is made of other served models, as a `config.pbtxt` describes it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..backends.base import Backend
from ..config.model_info import ModelInfo, ModelKind
from ..config.triton.model_config import DeclaredTensor, EnsembleStep, TritonConfig
from ..core.errors import RequestError, Unavailable, as_request_error
from ..core.messages import InferRequest, InferResult, Placement, Statistics
from ..core.parameters import refuse_unknown
from ..core.tensors import Array, Signature, Tensors, TensorSpec, fits, listed
from ..core.threads import all_or_none
from ..protocols.v2.replies import output_tensors
from .admission import Permit
from .handle import ModelHandle

# This is the type of `ModelDirectory.handle_for`.
FindHandle = Callable[[str, str | None], ModelHandle | None]

_PLACEMENT = Placement("ensemble", "", "", 0, 0)


class EnsembleBackend(Backend):
    """Each step starts once its inputs exist, and waits in its own model's queue.

    The models are looked up for each request. So they may load in any order, and a
    new version of one takes over without the ensemble being loaded again.
    """

    def __init__(self, name: str, config: TritonConfig, find: FindHandle) -> None:
        self._name = name
        self._steps = config.steps
        self._find = find
        self._is_batched = config.max_batch_size > 0
        self._is_asking = False
        inputs = config.inputs.items()
        signature = Signature(
            _specs({name: t for name, t in inputs if not t.is_optional}),
            _specs(config.outputs),
            _specs({name: t for name, t in inputs if t.is_optional}),
        )
        self.info = ModelInfo(
            ModelKind.ENSEMBLE, signature, signature, _PLACEMENT, instances=1
        )

    def problem(self) -> str | None:
        try:
            handles = self._handles()
        except Unavailable as error:
            return error.message
        late = [handle.interface.name for handle in handles if handle.problem()]
        return f"its steps {listed(late)} are restarting" if late else None

    def statistics(self) -> Statistics:
        return Statistics()

    async def close(self) -> None:
        """It holds nothing: the steps' models stay loaded."""

    async def infer(self, request: InferRequest) -> InferResult:
        signature = self.info.signature
        started = time.monotonic()
        signature.check(request.inputs, self._name)
        if request.parameters:
            self._refuse_unknown(request.parameters)
        tensors = dict(request.inputs)
        tasks = list[asyncio.Task[None]]()
        producers: dict[str, asyncio.Task[None]] = {}
        with contextlib.ExitStack() as permits:
            # A permit keeps its version loaded, even if a new version replaces it
            # meanwhile.
            admitted = [
                (h, permits.enter_context(h.reserve())) for h in self._handles()
            ]
            for step, handle_and_permit in zip(self._steps, admitted, strict=True):
                awaited = {producers[t] for t in step.inputs.values() if t in producers}
                run = self._run_step(
                    step, *handle_and_permit, request, tensors, awaited
                )
                tasks.append(asyncio.create_task(run))
                producers |= dict.fromkeys(step.outputs.values(), tasks[-1])
            await all_or_none(tasks)
        outputs = {s.name: self._output(s, tensors[s.name]) for s in signature.outputs}
        rows = len(next(iter(outputs.values()))) if self._is_batched else 1
        return InferResult(outputs, 0, time.monotonic() - started, _PLACEMENT, (rows,))

    def _refuse_unknown(self, parameters: Mapping[str, Any]) -> None:
        """Refuses a parameter that no step knows, unless a step accepts any."""
        known = set[str]()
        signature = self.info.signature
        for step, handle in zip(self._steps, self._handles(), strict=True):
            info = handle.interface.info
            if (
                step_parameters := info.parameters_for(info.is_for_graph(step.inputs))
            ) is None:
                return
            known |= step_parameters
        if known or signature.optional_inputs:
            refuse_unknown(parameters, known, [s.name for s in signature.all_inputs])

    async def _run_step(
        self,
        step: EnsembleStep,
        handle: ModelHandle,
        permit: Permit,
        request: InferRequest,
        tensors: Tensors,
        awaited: set[asyncio.Task[None]],
    ) -> None:
        for task in awaited:
            await task
        info = handle.interface.info
        started = time.monotonic()
        raw = info.is_for_graph(step.inputs)
        inputs = {
            spec.name: _fitted(tensors[step.inputs[spec.name]], spec)
            for spec in info.signature_for(raw).all_inputs
            # An optional input of the ensemble may have been left out.
            if step.inputs.get(spec.name) in tensors
        }
        deadline = min(request.deadline, started + handle.timeout)
        step_request = InferRequest(
            request.id, inputs, request.parameters, raw, deadline
        )
        step_request.caller = request.caller
        try:
            permit.enter_queue()
            result = await handle.infer(step_request, permit)
        except Exception as fault:
            error = as_request_error(fault)
            handle.metrics.add_failure(error.reason, time.monotonic() - started)
            raise error.within(f"the step of model {step.model!r}") from None
        outputs = output_tensors(result)
        produced = {tensor: outputs[name] for name, tensor in step.outputs.items()}
        tensors |= produced
        permit.acquired_at = started
        handle.report_success(result, permit)
        permit.leave_queue(sum(array.nbytes for array in produced.values()))

    def _output(self, spec: TensorSpec, array: Array) -> Array:
        if mismatch := spec.mismatch(array := _fitted(array, spec)):
            raise RequestError(
                f"output {spec.name!r} does not fit the ensemble's config.pbtxt: "
                f"{mismatch}"
            )
        return array

    def _handles(self) -> list[ModelHandle]:
        """Returns the handle of each step.

        Raises `Unavailable` unless all fit their steps.
        """
        if self._is_asking:
            raise Unavailable("it is among its own steps")
        self._is_asking = True
        try:
            return [self._handle_of(step) for step in self._steps]
        finally:
            self._is_asking = False

    def _handle_of(self, step: EnsembleStep) -> ModelHandle:
        try:
            handle = self._find(step.model, step.version)
            if handle is None:
                raise Unavailable("it is another runtime's, or has its own `predict`")
            if handle.kind is ModelKind.ENSEMBLE and (problem := handle.problem()):
                raise Unavailable(problem)
            info = handle.interface.info
            _check_names(step, info.signature_for(info.is_for_graph(step.inputs)))
        except RequestError as error:
            place = f"the step of model {step.model!r} in ensemble_scheduling"
            raise Unavailable(f"{place}: {error.message}") from None
        return handle


def _specs(tensors: Mapping[str, DeclaredTensor]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            name, str(t.datatype), t.shape if t.inner_shape is None else t.inner_shape
        )
        for name, t in tensors.items()
    )


def _check_names(step: EnsembleStep, signature: Signature) -> None:
    for key, mapped, specs in (
        ("input_map", step.inputs, signature.all_inputs),
        ("output_map", step.outputs, signature.outputs),
    ):
        names = [spec.name for spec in specs]
        if not mapped.keys() <= set(names):
            raise Unavailable(
                f"expected keys among {listed(names)} in {key}, got {listed(mapped)}"
            )
    if missing := sorted(signature.input_names - step.inputs.keys()):
        raise Unavailable(f"input_map lacks {listed(missing)}")


def _fitted(array: Array, spec: TensorSpec) -> Array:
    """Adds or drops a batch dimension of 1, for a model that differs in batching."""
    shapes = [array, array[None], *([array[0, ...]] if array.shape[:1] == (1,) else [])]
    expected = array.shape if spec.shape is None else tuple(spec.shape)
    return next(
        (candidate for candidate in shapes if fits(expected, candidate.shape)), array
    )
