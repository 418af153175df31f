"""What passes between a model's handle and its backend, in or across processes."""

import abc
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .labels import Labels
from .tensors import Signature, Tensors

OPENVINO = "OpenVINOExecutionProvider"
CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Placement:
    """Where a model really runs."""

    provider: str
    device: str
    precision: str
    openvino_nodes: int
    total_nodes: int
    fallback_reason: str | None = None


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a loaded model that are fixed at its load."""

    # That of the pipeline, if the model has one.
    signature: Signature
    graph_signature: Signature
    placement: Placement
    # By output, for `signature` and then for `graph_signature`.
    labels: tuple[Mapping[str, Labels], Mapping[str, Labels]]
    instances: int
    max_batch_size: int = 0

    def signature_for(self, raw: bool) -> Signature:
        return self.graph_signature if raw else self.signature

    def labels_for(self, raw: bool) -> Mapping[str, Labels]:
        return self.labels[raw]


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
    # The backend tells this of any further bytes that it holds for the request.
    hold: Callable[[int], None] | None = None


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


@dataclass
class Statistics:
    """What a backend knows that no single result shows."""

    # The requests that wait for an instance.
    queued: int = 0
    # How often each kind of event has happened: "batch_reruns" and "restarts".
    counts: Counter[str] = field(default_factory=Counter)


class Backend(abc.ABC):
    """Runs requests on a loaded model, in this process or in others.

    Its methods are called on the event loop. Cancelling one withdraws the request, if
    its run has not started.
    """

    info: ModelInfo

    @property
    def is_ready(self) -> bool:
        """False while no process can answer for the model."""
        return True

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
