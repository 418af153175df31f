"""What passes between the transports and a loaded model, in or across processes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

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
    """What the transports need to know of a loaded model."""

    signature: Signature
    graph_signature: Signature
    placement: Placement
    labels: tuple[str, ...]
    instances: int

    def signature_for(self, raw: bool) -> Signature:
        return self.graph_signature if raw else self.signature


@dataclass(slots=True)
class InferRequest:
    request_id: str
    inputs: Tensors
    parameters: Mapping[str, Any]
    # Skip the pipeline.
    raw: bool
    # On `time.monotonic`, which all processes of a machine share.
    deadline: float


@dataclass(slots=True)
class InferResult:
    outputs: Tensors
    queued_seconds: float
    run_seconds: float
    placement: Placement
    # The rows of the run. Only one of the requests that shared it reports them.
    batch_rows: int = 0
    # A guard sent this request to the CPU provider.
    diverted: bool = False


class Backend(Protocol):
    """A loaded model, in this process or in workers."""

    info: ModelInfo

    async def run(self, call: InferRequest) -> InferResult: ...
