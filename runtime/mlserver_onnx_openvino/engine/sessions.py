"""ONNX Runtime sessions that raise on failure and never switch provider silently."""

import contextlib
import json
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ..core.errors import LoadError, unknown_key
from ..core.messages import CPU, OPENVINO
from ..core.tensors import Array, Tensors
from ..native.library import library_path

ASSIGNMENT_ENTRY = "session.record_ep_graph_assignment_info"
SPINNING_ENTRY = "session.intra_op.allow_spinning"
# The start of the name of each node and tensor that we add to a graph.
ADDED = "__guard_"
# The start of the name of a wrapper that keeps one node on the CPU provider.
KEPT = f"{ADDED}kept_"
# The OpenVINO provider takes no node from a nested graph of this name.
CPU_ONLY_GRAPH = "tf2onnx"
# The start of the name of an output that stands for the output named by the rest.
ALIAS = f"{ADDED}alias_"
# A graph that adds vectors `a` and `b`, to see whether a failed run raises.
CANARY = "canary.onnx"
# OpenVINO keeps kernels for each shape that it meets: by default 5,000 of them.
_KERNELS_KEPT = "512"
# ONNX Runtime would print each failed run, with tensor data and without a request id.
_FATAL_ONLY = 4
_LEVEL = "graph_optimization_level"
_LOWER_LEVELS = (2, 1)
_NO_CPU_FALLBACK = {"session.disable_cpu_ep_fallback": "1"}
_OUT_OF_MEMORY = re.compile(r"bad_alloc|bad allocation|(?:Failed to|not) allocate ")
_NOISE = re.compile(
    r"^.*\[OpenVINO-EP\] (In Error )?|^\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Exception from \S+ |Load model from \S+ failed:| failed at src/\S+"
    r"|/\S+\.(cc|cpp|h):\d+ [^()]*\([^()]*\)( const)? ?"
)


@dataclass(frozen=True)
class SessionConfig:
    device: str = "CPU"
    precision: str = "f32"
    provider_options: dict[str, str] = field(default_factory=dict)
    properties: dict[str, dict[str, str]] = field(default_factory=dict)
    session_options: dict[str, Any] = field(default_factory=dict)
    config_entries: dict[str, str] = field(default_factory=dict)
    run_options: dict[str, Any] = field(default_factory=dict)
    # Inputs that the graph writes into, each through its output of the same name.
    in_place: tuple[str, ...] = ()
    # The instruction set whose build of our operators the graph needs, if any.
    native_operators: str | None = None


@dataclass
class Assignment:
    """Which provider has each of the model's own nodes."""

    # How many nodes of each operator are on OpenVINO, and how many are not.
    on: Counter[str] = field(default_factory=Counter)
    off: Counter[str] = field(default_factory=Counter)
    # The operator of each node that OpenVINO declined, as against those that we kept.
    refused: dict[str, str] = field(default_factory=dict)


class RunFailure(Exception):
    """A provider refused to load a model or to run it. The text is the provider's."""

    @property
    def is_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(str(self)))


class Diverted(RunFailure):
    """A guard does not trust OpenVINO with a request. The text says why."""


Run = Callable[[Tensors], Tensors]


class Session:
    """One `InferenceSession`. `run` blocks, and releases the GIL while it computes."""

    def __init__(
        self, path: Path, config: SessionConfig, options: Any, provider: Any
    ) -> None:
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry(ASSIGNMENT_ENTRY, "1")
        _assign(options, config.session_options, "session_options")
        for key, value in config.config_entries.items():
            options.add_session_config_entry(key, value)
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY
        _assign(self._run_options, config.run_options, "run_options")
        # All sessions of a process would draw the same "random" numbers.
        onnxruntime.set_seed(secrets.randbits(31))
        started = time.process_time()
        try:
            if config.native_operators:
                library = library_path(config.native_operators)
                options.register_custom_ops_library(str(library))
            # Left to itself, ONNX Runtime swaps a failing provider for the CPU's.
            self._session = onnxruntime.InferenceSession(
                path, options, providers=[provider], enable_fallback=False
            )
        except Exception as error:  # Its errors share no narrower base.
            raise RunFailure(_summary(error)) from None
        self.compile_seconds = time.process_time() - started
        # The public `run` repeats checks of ours, at a fifth of a small model's cost.
        self._run = self._session._sess.run  # noqa: SLF001
        inputs = [
            *self._session.get_inputs(),
            *self._session.get_overridable_initializers(),
        ]
        self._inputs = [tensor.name for tensor in inputs]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        self._public_outputs = [name.removeprefix(ALIAS) for name in self._outputs]

    def run(self, inputs: Tensors) -> Tensors:
        """Inputs that the graph does not have are left out."""
        feed = {name: inputs[name] for name in self._inputs if name in inputs}
        try:
            outputs = self._run(self._outputs, feed, self._run_options)
        except Exception as error:
            raise RunFailure(_summary(error)) from None
        return dict(zip(self._public_outputs, outputs, strict=True))

    def interrupt(self) -> None:
        """End the current run and all later ones. OpenVINO ignores this."""
        self._run_options.terminate = True

    def output_types(self) -> dict[str, str]:
        """Returns each output's type as ONNX writes it, such as `tensor(float)`."""
        return {tensor.name: tensor.type for tensor in self._session.get_outputs()}

    def assignment(self) -> Assignment:
        """`get_providers` cannot tell: it lists OpenVINO even with no node on it."""
        # Both branches of a wrapper have its node, under one name.
        nodes = {
            (node.name, node.op_type, part.ep_name == OPENVINO)
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }
        kept = {n.removeprefix(KEPT) for n, _, _ in nodes if n.startswith(KEPT)}
        result = Assignment()
        for name, op_type, is_on_openvino in nodes:
            if name.startswith(ADDED):
                continue
            counts = result.on if is_on_openvino else result.off
            counts[op_type] += 1
            if not (is_on_openvino or name in kept):
                result.refused[name] = op_type
        return result


class InPlaceSession(Session):
    """A session that changes its `in_place` inputs, and returns the other output.

    Only one thread may use it. Those inputs must be contiguous, and must move or change
    shape only together.
    """

    def __init__(
        self, path: Path, config: SessionConfig, options: Any, provider: Any
    ) -> None:
        super().__init__(path, config, options, provider)
        self._written = config.in_place
        self._binding = self._session.io_binding()
        self._read = [name for name in self._inputs if name not in self._written]
        (self._result,) = set(self._public_outputs) - set(self._written)
        self._bound: tuple[object, ...] = ()

    def run(self, inputs: Tensors) -> Tensors:
        binding = self._binding
        first = inputs[self._written[0]]
        # The arrays must live until the run has ended, as only addresses are bound.
        read = {name: np.asarray(inputs[name], order="C") for name in self._read}
        try:
            for name, array in read.items():
                binding.bind_input(name, *_buffer_of(array))
            binding.bind_output(ALIAS + self._result)
            last = inputs[self._written[-1]]
            buffers = _buffer_of(first), _buffer_of(last)
            if buffers != self._bound:
                for name in self._written:
                    binding.bind_input(name, *_buffer_of(inputs[name]))
                    binding.bind_output(ALIAS + name, *_buffer_of(inputs[name]))
                self._bound = buffers
            self._session.run_with_iobinding(binding, self._run_options)
        except Exception as error:
            raise RunFailure(_summary(error)) from None
        return {self._result: binding.get_outputs_as_ortvaluevector()[0].numpy()}


def _buffer_of(array: Array) -> tuple[object, ...]:
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data


def has_openvino() -> bool:
    return OPENVINO in onnxruntime.get_available_providers()


def openvino_devices() -> list[str]:
    state = onnxruntime.capi._pybind_state  # noqa: SLF001 (exported nowhere else)
    return list(state.get_available_openvino_device_ids()) if has_openvino() else []


def open_cpu(
    path: Path,
    config: SessionConfig,
    threads: int,
    external_files: Mapping[str, Array] | None = None,
) -> Session:
    """`external_files` gives the bytes of a model's weight files, by their names."""
    options = onnxruntime.SessionOptions()
    if external_files:
        contents = list(external_files.values())
        options.add_external_initializers_from_files_in_memory(
            list(external_files), contents, [content.size for content in contents]
        )
    options.intra_op_num_threads = threads
    if SPINNING_ENTRY not in config.config_entries:
        # Spinning threads take the core that the event loop needs.
        options.add_session_config_entry(SPINNING_ENTRY, "0")
    try:
        kind = InPlaceSession if config.in_place else Session
        return kind(path, config, options, CPU)
    except RunFailure as failure:
        # ONNX Runtime's own optimiser breaks some valid graphs, such as in FP16.
        if _LEVEL in config.session_options:
            raise
        for level in _LOWER_LEVELS:
            lower = replace(
                config, session_options=config.session_options | {_LEVEL: level}
            )
            with contextlib.suppress(RunFailure):
                return open_cpu(path, lower, threads, external_files)
        raise failure


def open_for_inspection(path: Path, threads: int = 1, packs: bool = False) -> Session:
    """Opens a session on the CPU provider quickly, with no optimisation.

    It reads its weights where they lie, unless it `packs` them.
    """
    config = SessionConfig(
        session_options={"graph_optimization_level": 0},
        config_entries={"session.disable_prepacking": str(int(not packs))},
    )
    return open_cpu(path, config, threads)


def open_openvino(path: Path, config: SessionConfig, threads: int) -> Session:
    """The file `CANARY` must be in the same folder as `path`."""
    if config.device.startswith("NPU"):
        # The provider would compile for the CPU if the NPU fails, and not tell us.
        config = replace(
            config, config_entries=config.config_entries | _NO_CPU_FALLBACK
        )
    if config.device != "CPU":
        return _open_on(config.device, path, config, {})
    # With pinning on, OpenVINO would put every session on the same core.
    properties = {
        "ENABLE_CPU_PINNING": "NO",
        "CPU_RUNTIME_CACHE_CAPACITY": _KERNELS_KEPT,
    }
    # A stream of one thread swallows errors and hands back the previous output.
    if threads == 1:
        return _open_on("CPU", path, config, properties | {"NUM_STREAMS": "0"})
    properties |= {
        "NUM_STREAMS": "1",
        "INFERENCE_NUM_THREADS": str(threads),
        "ENABLE_HYPER_THREADING": "YES",
    }
    # OpenVINO may grant one thread though we ask for more. AUTO raises even then, but
    # it ignores the cap on kernels, so it is only for that case.
    canary = _open_on("CPU", path.with_name(CANARY), config, properties)
    return _open_on("CPU" if _raises(canary) else "AUTO:CPU", path, config, properties)


def _raises(canary: Session) -> bool:
    three = np.ones(3, np.float32)
    try:
        canary.run({"a": three, "b": three})
    except RunFailure:
        return False
    try:
        canary.run({"a": three, "b": three[:2]})
    except RunFailure:
        return True
    return False


def _open_on(
    device: str, path: Path, config: SessionConfig, defaults: dict[str, str]
) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # OpenVINO optimises the graph itself, and knows few of ONNX Runtime's fused nodes.
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    family = config.device.partition(".")[0]
    # Unless told, OpenVINO computes in bf16 on CPUs that have it.
    defaults = defaults | {"INFERENCE_PRECISION_HINT": config.precision}
    properties = config.properties | {
        family: defaults | config.properties.get(family, {})
    }
    provider_options = config.provider_options | {
        "device_type": device,
        "load_config": json.dumps(properties),
    }
    return Session(path, config, options, (OPENVINO, provider_options))


def check_attributes(config: SessionConfig) -> None:
    if config.run_options.get("terminate"):
        raise LoadError("run_options: remove `terminate`; it would end every run")
    _assign(onnxruntime.SessionOptions(), config.session_options, "session_options")
    _assign(onnxruntime.RunOptions(), config.run_options, "run_options")


def _assign(target: Any, values: dict[str, Any], section: str) -> None:
    known = [k for k, v in vars(type(target)).items() if isinstance(v, property)]
    for key, value in values.items():
        if key not in known:
            raise LoadError(unknown_key(section, key, known))
        kind: Any = type(getattr(target, key))
        try:
            if hasattr(kind, "__members__"):
                members = kind.__members__.values()
                setattr(target, key, {int(member): member for member in members}[value])
            else:
                setattr(target, key, value)
        except (TypeError, KeyError, RuntimeError):
            raise LoadError(
                f"{section}.{key}: expected a valid {kind.__name__}, got {value!r:.80}"
            ) from None


def _summary(error: Exception) -> str:
    """Returns the provider's message on one line, without its source paths and
    prefixes.
    """
    text = " ".join(str(error).split())
    text = _NOISE.sub("", text)
    return text if len(text) <= 500 else f"{text[:200]} ... {text[-300:]}"
