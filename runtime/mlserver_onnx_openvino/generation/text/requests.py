"""Prompts to continue, as every protocol passes them on."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.messages import RequestBody

# A text, or its token ids.
TextOrIds = str | list[int]


@dataclass(frozen=True)
class CompletionRequest(RequestBody):
    prompts: Sequence[TextOrIds]
    # None asks for no log-probabilities. 0 asks only for those of the generated tokens.
    top_logprobs: int | None = None
    echo: bool = False
    # The length to generate if neither the request nor the model has one.
    default_tokens: int = 256
