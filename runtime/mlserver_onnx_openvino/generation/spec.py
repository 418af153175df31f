"""What a task asks the engine to generate."""

from dataclasses import dataclass, field

from .decoder import Prompt
from .output_processor import OutputProcessor
from .sampling_params import SamplingParams


@dataclass(frozen=True)
class SequenceSpec:
    """One sequence. All choices for one prompt must have the same `Prompt` object."""

    prompt: Prompt
    sampling: SamplingParams
    output: OutputProcessor = field(default_factory=OutputProcessor)
    # Sequences share entries of the prefix cache only if this is equal.
    cache_scope: bytes = b""
