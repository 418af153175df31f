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
from .plan import CPU_GRAPH, OPENVINO_GRAPH, Plan
from .sessions import RunFailure, Session, open_cpu, open_openvino
from .tuning import Tuning

_SITUATIONS_KEPT = 4096
# How many real requests stand in for generated ones, when the model accepted none.
_FIRST_REQUESTS = 8


class NotTogether(Exception):
    """Something in a batch needs attention: run its requests one by one."""


@dataclass(slots=True)
class Answer:
    outputs: Tensors
    diverted: bool = False


class Runner:
    """Holds an OpenVINO session for each lane. A lane runs one thing at a time."""

    def __init__(self, model: str, plan: Plan, tuning: Tuning, folder: Path) -> None:
        self._model, self._plan, self._tuning, self._folder = (
            model,
            plan,
            tuning,
            folder,
        )
        self.lanes = tuning.lanes(plan.weight_bytes)
        self.lane_threads = tuning.threads // self.lanes
        self._guards = plan.guards
        self._lock = threading.Lock()
        self._cpu: Session | None = None
        self._sessions: dict[int, Session] = {}
        self._vouched: dict[Hashable, None] = {}
        self._comparisons_owed = 0 if plan.compared else _FIRST_REQUESTS
        self.placement = Placement(CPU, "CPU", "f32", 0, plan.total_nodes)
        reason = plan.fallback_reason
        if tuning.use_openvino and not reason:
            reason = self._open_lanes()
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

    def run(self, lane: int, inputs: Tensors, *, together: bool = False) -> Answer:
        """`together` says that `inputs` holds the rows of several requests."""
        self._guards.refuse_invalid(inputs, self._model)
        session = self._sessions.get(lane)
        if session is None:
            return Answer(self._on_cpu(inputs))
        objection = self._guards.objection(inputs)
        if self._tuning.fallback and self._guards.has_empty_input(inputs):
            objection = "an input is empty"
        if objection is None:
            situation = self._guards.situation(inputs)
            # The CPU provider goes first: it refuses what might crash OpenVINO.
            reference = self._on_cpu(inputs) if self._in_doubt(situation) else None
            try:
                outputs = session.run(inputs)
            except RunFailure as failure:
                self._heal(lane, session)
                if not self._tuning.fallback:
                    raise self._rejected(failure) from None
                objection = "it failed"
            else:
                objection = self._guards.take_alarm(outputs)
                if objection is None and self._tuning.fallback and has_nan(outputs):
                    objection = "it gave NaN"
                if objection is None and reference is not None:
                    objection = self._compare(situation, reference, outputs)
                if objection is None:
                    return Answer(outputs)
        if together:
            raise NotTogether
        if not self._tuning.fallback:
            raise InvalidRequest(
                f"model {self._model!r} has `fallback: false`, and OpenVINO cannot "
                f"answer this request exactly: {objection}"
            )
        return Answer(self._on_cpu(inputs), diverted=True)

    def close(self) -> None:
        self._sessions, self._cpu = {}, None

    def _open_lanes(self) -> str | None:
        try:
            sessions = {lane: self._open() for lane in range(self.lanes)}
        except RunFailure as failure:
            return f"OpenVINO cannot run the model: {failure}"
        # A clash of libraries in this process may undo what worked in the examination.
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
        return self._warm(open_openvino(path, self._tuning.session, self.lane_threads))

    def _warm(self, session: Session) -> Session:
        for sample in self._plan.samples:
            session.run(sample.inputs)
        return session

    def _cpu_session(self) -> Session:
        """One for all lanes, made on first need: most models never have any."""
        with self._lock:
            if self._cpu is None:
                # Each lane's own thread joins the session's pool while it runs.
                threads = self._tuning.threads - self.lanes + 1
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

    def _heal(self, lane: int, session: Session) -> None:
        """A failed run leaves nodes set up for shapes that they never finished.

        Good runs of two other shapes set them up afresh. Building a new session does
        too, but stalls the whole process, so it is the last resort.
        """
        try:
            healed = bool(self._plan.samples) and not any(
                self._plan.tolerance.disagreement(
                    sample.outputs, session.run(sample.inputs)
                )
                for sample in self._plan.samples
            )
        except RunFailure:
            healed = False
        if not healed:
            fresh = self._open()
            with self._lock:
                if self._sessions:
                    self._sessions[lane] = fresh

    def _in_doubt(self, situation: Hashable | None) -> bool:
        if not self._tuning.verify:
            return False
        known = situation is None or situation in self._vouched
        return self._comparisons_owed > 0 or not known

    def _compare(
        self, situation: Hashable | None, reference: Tensors, outputs: Tensors
    ) -> str | None:
        if disagreement := self._plan.tolerance.disagreement(reference, outputs):
            reason = (
                f"OpenVINO disagrees with the CPU provider on a request: {disagreement}"
            )
            if self._tuning.fallback:
                self._fall_back(reason)
            return reason
        with self._lock:
            self._comparisons_owed -= 1
            self._vouched[situation] = None
            if len(self._vouched) > _SITUATIONS_KEPT:
                del self._vouched[next(iter(self._vouched))]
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
