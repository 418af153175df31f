"""What passes between a model's handle and its backend, in or across processes."""

import abc
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .caller import Caller
from .parameters import Parameters
from .tensors import Tensors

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
    # Why a generator or a voice runs on this provider, if no setting chose it.
    provider_reason: str | None = None
    # The instruction set of our own operators, if the model has them.
    native_operators: str | None = None


class RequestBody:
    """The base of the typed requests, such as a chat, that hold no tensors."""

    # OpenTelemetry's name for the operation, if that differs from the task's.
    operation: ClassVar[str | None] = None


class Reply(abc.ABC):
    """The base of the typed replies, such as generated text, that hold no tensors."""

    __slots__ = ()

    @abc.abstractmethod
    def estimated_bytes(self) -> int:
        """Roughly how large the reply will be once it is encoded."""


@dataclass(slots=True)
class InferRequest:
    """A decoded request, the same for every protocol and transport."""

    id: str
    inputs: Tensors
    parameters: Mapping[str, Any]
    # A raw request skips the model's task, and goes to its graph.
    raw: bool
    # The run does not start after this time. It is on `time.monotonic`, which all
    # processes share.
    deadline: float
    # The memory that the inputs take once decoded.
    size: int = 0
    # OpenAI's and Cohere's routes send this. `inputs` is empty then.
    body: RequestBody | None = None
    # The backend calls this with any further bytes that it holds for the request.
    hold: Callable[[int], None] | None = None
    # This is set only for a model that keeps something from one request for the next.
    caller: Caller | None = None
    # `parameters` in the task's own type, if the protocol has checked them already.
    checked_parameters: Parameters | None = None


@dataclass(slots=True)
class GenerationStats:
    """The counts and times of a generation, as of one part of its stream."""

    prompt_tokens: int
    is_first: bool
    is_last: bool = False
    # These three count all parts so far. Reasoning is part of the completion.
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    # For each token of this part, the time since the request or since the token before.
    first_token_seconds: list[float] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)
    # The time from the start of the request's first prefill until one had finished.
    prefill_seconds: float = 0.0


@dataclass(slots=True)
class InferResult:
    """All outputs of a request, or of one part of a stream, and how they were run."""

    outputs: Tensors
    queued_seconds: float
    run_seconds: float
    placement: Placement
    # The number of rows in each run. If requests shared a run, only one of them reports
    # it.
    batch_rows: tuple[int, ...] = ()
    # A guard sent this request to the CPU provider.
    diverted: bool = False
    # How many tokens a text task ran on, without padding.
    tokens: int = 0
    # A task that makes no tensors gives this. `outputs` is empty then.
    reply: Reply | None = None
    generation: GenerationStats | None = None


@dataclass
class Statistics:
    """What a backend knows that no single result shows."""

    # The requests that wait for an instance.
    queued: int = 0
    # How often each kind of event has happened, by the name of its metric.
    counts: Counter[str] = field(default_factory=Counter)
    prefix_cache_bytes: int = 0
