"""The requests of OpenAI's and Cohere's routes, which hold no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

# A text, or its token ids.
TextOrIds = str | list[int]


@dataclass(frozen=True)
class EmbeddingRequest:
    texts: Sequence[TextOrIds]


@dataclass(frozen=True)
class RerankRequest:
    """Its scores run from 0 to 1, whatever the model's own activation is."""

    query: str
    documents: Sequence[str]


@dataclass(frozen=True)
class CompletionRequest:
    prompts: Sequence[TextOrIds]


@dataclass(frozen=True)
class ChatRequest:
    messages: list[dict[str, str]]
    # Further variables for the chat template.
    variables: dict[str, Any] = field(default_factory=dict)


RequestBody = EmbeddingRequest | RerankRequest | CompletionRequest | ChatRequest
