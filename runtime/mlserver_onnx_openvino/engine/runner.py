"""One run of a model: on OpenVINO if it can be trusted, else on the CPU provider."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InvalidRequest, LoadError, RequestError
from ..core.logs import logger, printable
from ..core.messages import CPU, OPENVINO, Placement
from ..core.tensors import Tensors
from .guards import DIVISION_TRAP, has_nan
from .plan import CPU_GRAPH, OPENVINO_GRAPH, ExecutionPlan
from .sessions import RunFailure, Session, open_cpu, open_openvino
from .tuning import Tuning

_VERIFIED_KEYS_KEPT = 4096
# If the model accepted no generated request, this many real ones are compared instead.
_FIRST_REQUESTS = 8


class SplitBatch(Exception):
    """A guard fired on a batch, so its requests have to be run one by one."""


@dataclass(slots=True)
class RunOutput:
    outputs: Tensors
    # A guard sent this run to the CPU provider.
    diverted: bool = False


class Runner:
    """Runs a model's graph on input arrays, with the guards, and returns the outputs.

    It holds one OpenVINO session for each instance. `run` blocks, and may be called
    from several threads at once as long as each uses a different instance.
    """

    def __init__(
        self, model: str, plan: ExecutionPlan, tuning: Tuning, folder: Path
    ) -> None:
        self._model, self._plan, self._tuning, self._folder = (
            model,
            plan,
            tuning,
            folder,
        )
        self.instances = tuning.instances(plan.weight_bytes)
        self.instance_threads = tuning.threads // self.instances
        # `run` does its computing on the thread that calls it, and on no other.
        self.computes_on_caller = (
            self.instance_threads == 1 and tuning.session.device == "CPU"
        )
        self.time_follows_shapes = plan.time_follows_shapes
        self._guards = plan.guards
        self._lock = threading.Lock()
        self._cpu: Session | None = None
        self._sessions: dict[int, Session] = {}
        self._verified: dict[Hashable, None] = {}
        self._comparisons_left = 0 if plan.compared else _FIRST_REQUESTS
        self.placement = Placement(CPU, "CPU", "f32", 0, plan.total_nodes)
        reason = plan.fallback_reason
        if tuning.use_openvino and not reason:
            reason = self._open_instances()
        if reason:
            if not tuning.fallback:
                raise LoadError(f"{reason}. Remove `fallback: false` to use {CPU}")
            self._fall_back(reason)
        if self.placement.provider == CPU:
            try:
                self._warm(self._cpu_session())
            except RunFailure as failure:
                raise LoadError(
                    f"ONNX Runtime cannot run the model: {failure}"
                ) from None

    def run(
        self, instance: int, inputs: Tensors, *, batched: bool = False
    ) -> RunOutput:
        """`batched` says that `inputs` holds the rows of several requests."""
        self._guards.refuse_invalid(inputs, self._model)
        session = self._sessions.get(instance)
        if session is None:
            return RunOutput(self._on_cpu(inputs))
        fallback_reason = self._guards.fallback_reason(inputs)
        if self._tuning.fallback and self._guards.has_empty_input(inputs):
            fallback_reason = "an input is empty"
        if fallback_reason is None:
            cache_key = self._guards.cache_key(inputs)
            # The CPU provider goes first: it refuses what might crash OpenVINO.
            reference = (
                self._on_cpu(inputs) if self._needs_comparison(cache_key) else None
            )
            try:
                outputs = session.run(inputs)
            except RunFailure as failure:
                self._recover(instance, session)
                if not self._tuning.fallback:
                    raise self._rejected(failure) from None
                fallback_reason = "it failed"
            else:
                fallback_reason = self._guards.pop_failed_check(outputs)
                if (
                    fallback_reason is None
                    and self._tuning.fallback
                    and has_nan(outputs)
                ):
                    fallback_reason = "it gave NaN"
                if fallback_reason is None and reference is not None:
                    fallback_reason = self._compare(cache_key, reference, outputs)
                if fallback_reason is None:
                    return RunOutput(outputs)
        if batched:
            raise SplitBatch
        if not self._tuning.fallback:
            raise InvalidRequest(
                f"model {self._model!r} has `fallback: false`, and OpenVINO cannot "
                f"answer this request exactly: {fallback_reason}"
            )
        return RunOutput(self._on_cpu(inputs), diverted=True)

    def close(self) -> None:
        self._sessions, self._cpu = {}, None

    def _open_instances(self) -> str | None:
        try:
            sessions = {instance: self._open() for instance in range(self.instances)}
        except RunFailure as failure:
            return f"OpenVINO cannot run the model: {failure}"
        # Another OpenVINO library in this process can break what was verified.
        on, off = sessions[0].operators()
        if not on:
            return "OpenVINO took none of the model's operators in the serving process"
        self._sessions = sessions
        config = self._tuning.session
        self.placement = Placement(
            OPENVINO, config.device, config.precision, on.total(), (on + off).total()
        )
        return None

    def _open(self) -> Session:
        path = self._folder / OPENVINO_GRAPH
        return self._warm(
            open_openvino(path, self._tuning.session, self.instance_threads)
        )

    def _warm(self, session: Session) -> Session:
        for sample in self._plan.samples:
            session.run(sample.inputs)
        return session

    def _cpu_session(self) -> Session:
        """Shared by all instances, and created lazily as most models never need it."""
        with self._lock:
            if self._cpu is None:
                # Each instance's own thread joins the session's pool while it runs.
                threads = self._tuning.threads - self.instances + 1
                self._cpu = open_cpu(
                    self._folder / CPU_GRAPH, self._tuning.session, threads
                )
            return self._cpu

    def _on_cpu(self, inputs: Tensors) -> Tensors:
        try:
            session = self._cpu or self._cpu_session()
        except RunFailure as failure:
            raise RequestError(
                f"this request needs {CPU}, which cannot load the model: {failure}"
            ) from None
        try:
            return session.run(inputs)
        except RunFailure as failure:
            raise self._rejected(failure) from None

    def _rejected(self, failure: RunFailure) -> InvalidRequest:
        message = f"model {self._model!r} cannot run on these inputs"
        if DIVISION_TRAP in str(failure):
            return InvalidRequest(
                f"{message}: integer division by zero, or one that overflows"
            )
        return InvalidRequest(message, f"because of: {failure}")

    def _recover(self, instance: int, session: Session) -> None:
        """After a failed run, OpenVINO keeps stale shapes and fails valid requests too.

        Successful runs of two different shapes reset them. So does a new session, but
        creating one holds the GIL, so it is the last resort.
        """
        try:
            recovered = bool(self._plan.samples) and not any(
                self._plan.tolerance.disagreement(
                    sample.outputs, session.run(sample.inputs)
                )
                for sample in self._plan.samples
            )
        except RunFailure:
            recovered = False
        if not recovered:
            fresh = self._open()
            with self._lock:
                if self._sessions:
                    self._sessions[instance] = fresh

    def _needs_comparison(self, cache_key: Hashable | None) -> bool:
        if not self._tuning.verify:
            return False
        known = cache_key is None or cache_key in self._verified
        return self._comparisons_left > 0 or not known

    def _compare(
        self, cache_key: Hashable | None, reference: Tensors, outputs: Tensors
    ) -> str | None:
        if disagreement := self._plan.tolerance.disagreement(reference, outputs):
            reason = (
                f"OpenVINO disagrees with the CPU provider on a request: {disagreement}"
            )
            if self._tuning.fallback:
                self._fall_back(reason)
            return reason
        with self._lock:
            self._comparisons_left -= 1
            self._verified[cache_key] = None
            if len(self._verified) > _VERIFIED_KEYS_KEPT:
                del self._verified[next(iter(self._verified))]
        return None

    def _fall_back(self, reason: str) -> None:
        with self._lock:
            if self.placement.fallback_reason:
                return
            self._sessions = {}
            nodes = self.placement.total_nodes
            self.placement = Placement(CPU, "CPU", "f32", 0, nodes, reason)
        logger.warning(
            "model %r is served by %s: %s", self._model, CPU, printable(reason)
        )
