"""One run of a model: on OpenVINO if it can be trusted, else on the CPU provider."""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..core.errors import InvalidRequest, LoadError, OutOfMemory, RequestError, TooLarge
from ..core.logs import logger, printable
from ..core.messages import CPU, OPENVINO, Placement
from ..core.paths import without_paths
from ..core.resources import shortage_in
from ..core.runs import active_runs
from ..core.tensors import Tensors
from .plan import CPU_GRAPH, OPENVINO_GRAPH, OPTIONAL_GRAPH, ExecutionPlan
from .sessions import Diverted, RunFailure, Session, open_cpu, open_openvino
from .spot_checks import ONE_OFF, SpotChecks, Verdict
from .tuning import Tuning
from .workspace import Workspace

# This is the number of the instance that has all of the model's threads.
WIDE = -1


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
        self, model: str, plan: ExecutionPlan, tuning: Tuning, workspace: Workspace
    ) -> None:
        self._model = model
        self._plan = plan
        self._tuning = tuning
        self._workspace = workspace
        self.instances = tuning.instances(plan.weight_bytes)
        self.instance_threads = tuning.threads // self.instances
        # `run` does its computing on the thread that calls it, and on no other.
        self.computes_on_caller = (
            self.instance_threads == 1
            and tuning.session.device == "CPU"
            and not plan.pools_threads
        )
        self.time_follows_shapes = plan.time_follows_shapes
        self._guards = plan.guards
        self._required_inputs = len(plan.signature.inputs)
        self._max_input_bytes = (
            tuning.max_memory_bytes / plan.memory_factor
            if plan.memory_factor
            else math.inf
        )
        self._may_fall_back = tuning.fallback and not plan.cpu_fault
        self._spot_checks = SpotChecks(plan, tuning.verify)
        self._lock = threading.Lock()
        # The key is the name of the graph's file.
        self._cpu_sessions: dict[str, Session] = {}
        self._wide_cpu_session: Session | None = None
        self._sessions: dict[int, Session] = {}
        self.placement = Placement(
            CPU,
            "CPU",
            "f32",
            0,
            plan.total_nodes,
            provider_reason=plan.cpu_reason,
            native_operators=plan.native_operators,
        )
        reason = plan.fallback_reason
        if tuning.use_openvino and not (reason or plan.cpu_reason):
            reason = self._open_instances()
        if plan.cpu_fault and not self._sessions:
            raise LoadError("; and ".join(filter(None, [reason, plan.cpu_fault])))
        if reason:
            if not tuning.fallback:
                raise LoadError(f"{reason}. Remove `fallback: false` to use {CPU}")
            self.fall_back(reason)
        if self.placement.provider == CPU:
            try:
                self._warm(self._cpu_session(CPU_GRAPH))
            except RunFailure as failure:
                raise LoadError(
                    f"ONNX Runtime cannot run the model: {failure}"
                ) from None

    def run(
        self, instance: int, inputs: Tensors, *, batched: bool = False
    ) -> RunOutput:
        """`batched` says that `inputs` holds the rows of several requests."""
        size = 0
        for array in inputs.values():
            size += array.nbytes
        if size > self._max_input_bytes:
            raise self._too_large(size)
        if len(inputs) == self._required_inputs:
            self._guards.refuse_invalid(inputs, self._model)
        if instance not in self._sessions:
            return RunOutput(self._on_cpu(inputs, instance))
        try:
            return RunOutput(self._on_openvino(instance, inputs))
        except Diverted as diverted:
            reason = str(diverted)
        if batched:
            raise SplitBatch
        if not self._may_fall_back:
            obstacle = self._plan.cpu_fault or "it has `fallback: false`"
            raise InvalidRequest(
                f"model {self._model!r}: OpenVINO cannot answer this request exactly, "
                f"as {reason}; and {obstacle}"
            )
        return RunOutput(self._on_cpu(inputs), diverted=True)

    def open_wide(self) -> None:
        """Adds the instance `WIDE`, which has weights of its own.

        Call it before serving.
        """
        if self._sessions:
            self._sessions[WIDE] = self._open(WIDE)
        else:
            session = self._open_cpu(CPU_GRAPH, self._tuning.threads)
            self._wide_cpu_session = self._warm(session)

    def close_wide(self) -> None:
        self._sessions.pop(WIDE, None)
        self._wide_cpu_session = None

    def close(self) -> None:
        self.close_wide()
        self._sessions = {}
        self._cpu_sessions = {}

    def _on_openvino(self, instance: int, inputs: Tensors) -> Tensors:
        """Raises `Diverted` unless the outputs can be trusted."""
        if len(inputs) > self._required_inputs:
            raise Diverted("it was compiled with the defaults of the optional inputs")
        if reason := self._guards.fallback_reason(inputs):
            raise Diverted(reason)
        if self._guards.has_empty_input(inputs):
            if self._may_fall_back:
                raise Diverted("an input is empty")
            return self._run_compared(instance, inputs, ONE_OFF)
        key = self._spot_checks.due(inputs)
        if key is None:
            return self._run_guarded(instance, inputs)
        return self._run_compared(instance, inputs, key)

    def _run_guarded(self, instance: int, inputs: Tensors) -> Tensors:
        session = self._sessions.get(instance)
        if session is None:
            raise Diverted("the model has just been moved off it")
        try:
            outputs = session.run(inputs)
        except RunFailure as failure:
            self._recover(instance, session)
            if failure.is_out_of_memory or not self._may_fall_back:
                raise self._rejected(failure, inputs) from None
            raise Diverted("it failed") from None
        if reason := self._guards.pop_failed_check(outputs):
            raise Diverted(reason)
        return outputs

    def _run_compared(self, instance: int, inputs: Tensors, key: Hashable) -> Tensors:
        # The CPU provider goes first: it refuses what might crash OpenVINO.
        reference = self._on_cpu(inputs)
        outputs = self._run_guarded(instance, inputs)
        providers = (
            self._cpu_session(CPU_GRAPH).run,
            lambda varied: self._run_guarded(instance, varied),
        )
        verdict, difference = self._spot_checks.judge(
            key, inputs, (reference, outputs), providers
        )
        if verdict is Verdict.AGREES:
            return outputs
        reason = f"OpenVINO disagrees with the CPU provider on a request: {difference}"
        if verdict is Verdict.DISAGREES and self._may_fall_back:
            self.fall_back(reason)
        raise Diverted(reason)

    def _open_instances(self) -> str | None:
        try:
            sessions = {n: self._open(n) for n in range(self.instances)}
        except RunFailure as failure:
            if shortage_in(str(failure)):
                raise LoadError(str(failure)) from None
            return f"OpenVINO cannot run the model: {failure}"
        # Another OpenVINO library in this process can break what was verified.
        nodes = sessions[0].assignment()
        if not nodes.on:
            return "OpenVINO took none of the model's operators in the serving process"
        self._sessions = sessions
        config = self._tuning.session
        count = nodes.on.total()
        self.placement = Placement(
            OPENVINO, config.device, config.precision, count, count + nodes.off.total()
        )
        return None

    def _open(self, instance: int) -> Session:
        threads = self._tuning.threads if instance == WIDE else self.instance_threads
        with active_runs.compiling():
            path = self._workspace.restored() / (self._plan.prefix + OPENVINO_GRAPH)
            return self._warm(open_openvino(path, self._tuning.session, threads))

    def _warm(self, session: Session) -> Session:
        for sample in self._plan.samples:
            session.run(sample.inputs)
        return session

    def _cpu_session(self, graph: str) -> Session:
        """Returns a session that all instances share. Most models never need one."""
        with self._lock:
            if graph not in self._cpu_sessions:
                # Each instance's own thread joins the session's pool while it runs.
                threads = self._tuning.threads
                if not self._plan.pools_threads:
                    threads -= self.instances - 1
                self._cpu_sessions[graph] = self._open_cpu(graph, threads)
            return self._cpu_sessions[graph]

    def _open_cpu(self, graph: str, threads: int) -> Session:
        plan = self._plan
        config = self._tuning.session
        config = replace(
            config,
            session_options=plan.session_options | config.session_options,
            native_operators=plan.native_operators or config.native_operators,
        )
        with active_runs.compiling():
            path = self._workspace.restored() / (plan.prefix + graph)
            return open_cpu(path, config, threads)

    def _on_cpu(self, inputs: Tensors, instance: int = 0) -> Tensors:
        graph = CPU_GRAPH if len(inputs) == self._required_inputs else OPTIONAL_GRAPH
        session = self._cpu_sessions.get(graph)
        if instance == WIDE and graph == CPU_GRAPH:
            session = self._wide_cpu_session or session
        try:
            session = session or self._cpu_session(graph)
        except (RunFailure, LoadError) as failure:
            raise RequestError(
                f"this request needs {CPU}, which cannot load the model: "
                + without_paths(str(failure))
            ) from None
        try:
            return session.run(inputs)
        except RunFailure as failure:
            raise self._rejected(failure, inputs) from None

    def _too_large(self, size: int) -> TooLarge:
        return TooLarge(
            f"model {self._model!r}: a run on these inputs would take at least "
            f"{size * self._plan.memory_factor:.0f} bytes, over the limit of "
            f"{self._tuning.max_memory_bytes:.0f} (the model's `max_memory_bytes`)"
        )

    def _rejected(self, failure: RunFailure, inputs: Tensors) -> RequestError:
        if failure.is_out_of_memory:
            return OutOfMemory(
                f"model {self._model!r} ran out of memory on these inputs",
                f"because of: {failure}",
            )
        message = f"model {self._model!r} cannot run on these inputs"
        if fault := self._guards.failed_trap(str(failure)):
            return InvalidRequest(f"{message}: {fault}")
        if unequal := self._plan.signature.unequal_dimensions(inputs, self._model):
            message = f"{unequal}. It cannot run on these inputs"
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
            fresh = self._open(instance)
            with self._lock:
                if self._sessions:
                    self._sessions[instance] = fresh

    def fall_back(self, reason: str) -> None:
        with self._lock:
            if self.placement.fallback_reason:
                return
            self._sessions = {}
            nodes = self.placement.total_nodes
            self.placement = Placement(CPU, "CPU", "f32", 0, nodes, reason)
        logger.warning(
            "model %r is served by %s: %s", self._model, CPU, printable(reason)
        )
