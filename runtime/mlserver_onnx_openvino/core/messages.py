"""What passes between a model's handle and its backend, in or across processes."""

import abc
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .caller import Caller
from .details import Details
from .errors import InvalidRequest
from .requests import RequestBody
from .tensors import Labels, Signature, Tensors
from .triton_config import DeclaredTensor, TritonConfig

OPENVINO = "OpenVINOExecutionProvider"
CPU = "CPUExecutionProvider"
# A request of up to this size is never refused for lack of memory. The length of the
# queue bounds what such requests hold.
SMALL_BYTES = 64 * 1024


@dataclass(frozen=True)
class Placement:
    """Where a model really runs."""

    provider: str
    device: str
    precision: str
    openvino_nodes: int
    total_nodes: int
    fallback_reason: str | None = None
    # Why a generator runs on this provider, if no setting chose it.
    provider_reason: str | None = None


@dataclass(frozen=True)
class TaskInfo:
    """A model's task, as its callers see it."""

    # The pipeline's type.
    name: str
    # The most tokens of a text.
    max_length: int | None = None
    # The request parameters that it knows. None stands for all, as in a user's own.
    parameters: frozenset[str] | None = None
    # Set if the task was found from the model's files. It then answers only requests
    # that have one of these inputs, and all others go to the graph.
    claimed_inputs: frozenset[str] | None = None
    # Why a task that was found cannot be served.
    problem: str | None = None
    has_variable_results: bool = False


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a loaded model that are fixed at its load."""

    # That of the pipeline, if the model has one.
    signature: Signature
    graph_signature: Signature
    placement: Placement
    instances: int
    max_batch_size: int = 0
    task: TaskInfo | None = None
    # How many texts it can generate at a time, or 0 if it is no generator.
    max_sequences: int = 0
    config: TritonConfig | None = None
    # By output, for `signature` and for `graph_signature`.
    labels: Mapping[str, Labels] = field(default_factory=dict)
    graph_labels: Mapping[str, Labels] = field(default_factory=dict)

    @property
    def listed_signature(self) -> Signature:
        """The tensors of the metadata. A task that was only found leaves them alone."""
        is_found = self.task is not None and self.task.claimed_inputs is not None
        return self.signature_for(is_found)

    @property
    def declared_batch_size(self) -> int:
        """Triton's `max_batch_size`: above 0, all tensors have a batch dimension."""
        signature = self.listed_signature
        specs = signature.all_inputs + signature.outputs
        size = self.max_batch_size or (self.config.max_batch_size if self.config else 0)
        has_rows = all(spec.shape and spec.shape[0] == -1 for spec in specs)
        return min(size, 2**31 - 1) if has_rows else 0

    def declared_outputs(self, raw: bool) -> Mapping[str, DeclaredTensor]:
        """Those in the config.pbtxt, which describes the graph and no pipeline."""
        is_of_graph = self.signature_for(raw) is self.graph_signature
        return self.config.outputs if self.config and is_of_graph else {}

    def is_for_graph(self, input_names: Iterable[str]) -> bool:
        """Whether a request with these inputs bypasses a task that was only found."""
        task = self.task
        if task is None or task.claimed_inputs is None:
            return False
        names = set(input_names)
        of_graph = self.graph_signature.input_names
        if task.claimed_inputs.isdisjoint(names) or of_graph <= names:
            return True
        if task.problem:
            raise InvalidRequest(task.problem)
        return False

    def parameters_for(self, raw: bool) -> frozenset[str] | None:
        """The request parameters that are read. None stands for any."""
        if self.config and self.config.steps:
            return None  # An ensemble asks its steps for each request.
        # A generator's raw inputs are token ids, which it generates from too.
        if self.task and not self.task.problem and (self.max_sequences or not raw):
            return self.task.parameters
        return frozenset()

    def signature_for(self, raw: bool) -> Signature:
        return self.graph_signature if raw else self.signature

    def labels_for(self, raw: bool) -> Mapping[str, Labels]:
        return self.graph_labels if raw else self.labels


@dataclass(slots=True)
class InferRequest:
    """A decoded request, the same for every protocol and transport."""

    id: str
    inputs: Tensors
    parameters: Mapping[str, Any]
    # Skip the pipeline.
    raw: bool
    # The run does not start after this `time.monotonic`, which all processes share.
    deadline: float
    # The memory that the inputs take once decoded.
    size: int = 0
    # What OpenAI's and Cohere's routes send. `inputs` is empty then.
    body: RequestBody | None = None
    # The backend tells this of any further bytes that it holds for the request.
    hold: Callable[[int], None] | None = None
    # Set only for a model that keeps something from one request for the next.
    caller: Caller | None = None


@dataclass(slots=True)
class Progress:
    """How far a generation has got with a result, or with one part of a stream."""

    # For each prompt whose text ends in this part: stop, length or tool_calls.
    finish_reasons: list[str | None]
    prompt_tokens: int
    is_first: bool
    is_last: bool = False
    # The tokens that have been made so far.
    completion_tokens: int = 0
    # Those of them that were part of a chat's reasoning.
    reasoning_tokens: int = 0
    # The prompts' tokens that came from the prefix cache, so far.
    cached_tokens: int = 0
    # For each token of this part, the time since the request or since the last token.
    first_token_seconds: list[float] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)
    # From the start of the request's first prefill to the end of one.
    prefill_seconds: float = 0.0
    # By the text's index, for those that have any in this part.
    details: dict[int, Details] = field(default_factory=dict)


@dataclass(slots=True)
class InferResult:
    """All outputs of a request, or of one part of a stream, and how they were run."""

    outputs: Tensors
    queued_seconds: float
    run_seconds: float
    placement: Placement
    # The rows of each run. Only one of the requests that shared a run reports them.
    batch_rows: tuple[int, ...] = ()
    # A guard sent this request to the CPU provider.
    diverted: bool = False
    # How many tokens a text task ran on, without padding.
    tokens: int = 0
    progress: Progress | None = None


@dataclass
class Statistics:
    """What a backend knows that no single result shows."""

    # The requests that wait for an instance.
    queued: int = 0
    # How often each kind of event has happened, by the name of its metric.
    counts: Counter[str] = field(default_factory=Counter)
    prefix_cache_bytes: int = 0


class Backend(abc.ABC):
    """Runs requests on a loaded model, in this process or in others.

    Its methods are called on the event loop. Cancelling one withdraws the request, if
    its run has not started, and ends a generation after its current step.
    """

    info: ModelInfo

    def problem(self) -> str | None:
        """Why the model is not ready, or None if it is."""
        return None

    def fall_back(self, reason: str) -> None:  # noqa: B027 (most have nothing to do)
        """A request, perhaps in another process, has shown OpenVINO to be wrong."""

    @abc.abstractmethod
    def statistics(self) -> Statistics:
        """This one may be called from any thread."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    @abc.abstractmethod
    def infer(self, request: InferRequest) -> Awaitable[InferResult]: ...

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        """The result in parts, as they are made. A single run is a single part."""
        yield await self.infer(request)
