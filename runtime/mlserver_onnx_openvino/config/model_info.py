"""The facts about a loaded model that its callers can see."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..core.errors import InvalidRequest
from ..core.messages import Placement
from ..core.tensors import Labels, Signature
from .triton.model_config import DeclaredTensor, TritonConfig


class ModelKind(enum.Enum):
    """How a model answers. This is decided once, when the model is loaded."""

    # It takes and gives the tensors of its graph.
    GRAPH = enum.auto()
    # A task turns requests into runs of its graph. The graph can be called too.
    PIPELINE = enum.auto()
    # A task turns requests into sequences for the generation engine.
    GENERATOR = enum.auto()
    # It only calls other models, as its config.pbtxt describes.
    ENSEMBLE = enum.auto()


@dataclass(frozen=True)
class TaskInfo:
    """The task that a model serves."""

    # The `type` of the pipeline.
    name: str
    # The most tokens that a text may have.
    max_length: int | None = None
    # The request parameters that it knows. None means any, as for a user's pipeline.
    parameters: frozenset[str] | None = None
    has_variable_results: bool = False
    # OpenTelemetry's `gen_ai.operation.name` for it, if there is one.
    operation: str | None = None
    takes_chats: bool = False
    # Whether tool calls have the model's `own` form or the `general` one.
    tool_format: str | None = None
    # It generates from what an encoder has read, as for a summary or a translation.
    has_encoder: bool = False


@dataclass(frozen=True)
class TaskDetection:
    """A task that the files of a graph suggest, and that no setting asked for.

    The graph stays the model's main interface, whether or not the task could be loaded.
    """

    name: str
    # A request is for the task only if it has one of these inputs.
    inputs: frozenset[str]
    # Why the task cannot be served.
    problem: str | None = None


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a loaded model that are fixed at its load."""

    kind: ModelKind
    # This is the task's signature, if the model has a task.
    signature: Signature
    graph_signature: Signature
    placement: Placement
    instances: int
    max_batch_size: int = 0
    # A pipeline or a generator has a task.
    task: TaskInfo | None = None
    detection: TaskDetection | None = None
    # How many sequences a generator can run at a time.
    max_sequences: int = 0
    # The size of a generator's weights, or 0 unless they are all in FP32.
    f32_weight_bytes: int = 0
    config: TritonConfig | None = None
    # The labels of each output of `signature`, and of `graph_signature`.
    labels: Mapping[str, Labels] = field(default_factory=dict)
    graph_labels: Mapping[str, Labels] = field(default_factory=dict)

    @property
    def task_problem(self) -> str | None:
        """Returns why a task that was detected is not served."""
        return self.detection.problem if self.detection else None

    @property
    def concurrency(self) -> int:
        """Returns how many requests the model works on at a time."""
        return self.max_sequences or self.instances

    @property
    def listed_signature(self) -> Signature:
        """Returns the tensors in the metadata.

        A detected task leaves those of the graph.
        """
        return self.graph_signature if self.detection else self.signature

    @property
    def declared_batch_size(self) -> int:
        """Returns triton's `max_batch_size`.

        Above 0, all tensors have a batch dimension.
        """
        signature = self.listed_signature
        specs = signature.all_inputs + signature.outputs
        if not all(spec.shape and spec.shape[0] == -1 for spec in specs):
            return 0
        size = self.max_batch_size or (self.config.max_batch_size if self.config else 0)
        return min(size, 2**31 - 1)

    def declared_outputs(self, raw: bool) -> Mapping[str, DeclaredTensor]:
        """Returns the outputs in the config.pbtxt, which describes only the graph."""
        if self.config and self.signature_for(raw) is self.graph_signature:
            return self.config.outputs
        return {}

    def is_for_graph(self, input_names: Iterable[str]) -> bool:
        """Returns whether a request with these inputs bypasses a detected task."""
        if self.detection is None:
            return False
        names = set(input_names)
        has_graph_inputs = self.graph_signature.input_names <= names
        if has_graph_inputs or self.detection.inputs.isdisjoint(names):
            return True
        if self.detection.problem:
            raise InvalidRequest(self.detection.problem)
        return False

    def parameters_for(self, raw: bool) -> frozenset[str] | None:
        """Returns the request parameters that the model reads. None means any."""
        if self.kind is ModelKind.ENSEMBLE:
            # An ensemble asks its steps, for each request.
            return None
        # A generator's raw inputs are token ids, from which it generates too.
        if self.task and (self.kind is ModelKind.GENERATOR or not raw):
            return self.task.parameters
        return frozenset()

    def signature_for(self, raw: bool) -> Signature:
        return self.graph_signature if raw else self.signature

    def labels_for(self, raw: bool) -> Mapping[str, Labels]:
        return self.graph_labels if raw else self.labels
