"""What verification found out about a model, and so how it is to be served."""

from collections import Counter
from dataclasses import dataclass, field

from ..core.tensors import Signature, Tensors
from .comparison import Tolerance
from .guards import Guards

CPU_GRAPH = "cpu.onnx"
OPENVINO_GRAPH = "openvino.onnx"
# This graph takes the optional inputs. In the other two, their defaults are constants.
OPTIONAL_GRAPH = "optional.onnx"
# From this size on, a model runs in a process of its own unless its settings say not
# to.
LARGE_WEIGHT_BYTES = 32 << 20


@dataclass
class Sample:
    """Generated inputs that the model accepts, and what it answers."""

    inputs: Tensors
    outputs: Tensors


@dataclass
class ExecutionPlan:
    """Made by the verifying process, and pickled for the process that serves."""

    signature: Signature
    guards: Guards
    tolerance: Tolerance
    weight_bytes: int
    total_nodes: int
    # The class of each column of a classifier's probabilities, by the output's name.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Two samples, of different shapes where possible, warm up and recover sessions.
    samples: list[Sample] = field(default_factory=list)
    # On how many generated requests the providers were compared, and the worst result.
    compared: int = 0
    largest_difference: float = 0.0
    on_openvino: Counter[str] = field(default_factory=Counter)
    off_openvino: Counter[str] = field(default_factory=Counter)
    # No value in a request can make a run take longer than others of the same shapes.
    time_follows_shapes: bool = False
    # The outputs that a Softmax or a Sigmoid has made already.
    probability_outputs: frozenset[str] = frozenset()
    # Why a small request could ask for any amount of time or memory.
    unbounded_reason: str | None = None
    # The bytes of a run's largest tensor for each byte of its inputs, or 0 if unknown.
    memory_factor: float = 0.0
    # The CPU time that opening one session takes, during which Python stands still.
    compile_seconds: float = 0.0
    # A first guess at a run's time, for each byte of its inputs.
    seconds_per_byte: float = 0.0
    fallback_reason: str | None = None
    # Why the CPU provider is the model's usual one, and no fallback.
    cpu_reason: str | None = None
    # The instruction set of our operators, if the CPU provider's graph has any.
    native_operators: str | None = None
    # All instances share all threads, so that a lone run has them without a wide one.
    pools_threads: bool = False
    # The model's settings override these options of the CPU provider's sessions.
    session_options: dict[str, bool] = field(default_factory=dict)
    # The CPU provider gave two answers to one request, so it must answer no caller.
    cpu_fault: str | None = None
    unbatched_reason: str | None = "batching was not verified"
    # The start of the names of the graphs' files, if the workspace has several models.
    prefix: str = ""
