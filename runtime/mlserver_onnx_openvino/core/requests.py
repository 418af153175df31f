"""The requests of OpenAI's and Cohere's routes, which hold no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

# A text, or its token ids.
TextOrIds = str | list[int]


@dataclass(frozen=True)
class EmbeddingRequest:
    texts: Sequence[TextOrIds]
    # Cohere's word for what the texts are, which chooses among the model's prompts.
    input_type: str | None = None


@dataclass(frozen=True)
class RerankRequest:
    """Its scores run from 0 to 1, whatever the model's own activation is."""

    query: str
    documents: Sequence[str]


@dataclass(frozen=True)
class CompletionRequest:
    prompts: Sequence[TextOrIds]
    # None asks for no log-probabilities, and 0 for only those of the text's own tokens.
    top_logprobs: int | None = None
    echo: bool = False


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    # The JSON schema of its arguments.
    parameters: dict[str, Any]
    # Even a call that the model chose to make must fit that.
    is_strict: bool = False


@dataclass(frozen=True)
class ChatRequest:
    # As chat templates take them.
    messages: list[dict[str, Any]]
    # Further variables for the chat template.
    variables: dict[str, Any] = field(default_factory=dict)
    top_logprobs: int | None = None
    # Those that the model may call. It has to if `must_call`, and then maybe just one.
    tools: Sequence[Tool] = ()
    must_call: bool = False
    named_tool: str | None = None
    parallel_calls: bool = True

    @property
    def holds_calls(self) -> bool:
        """Whether calls must fit their schemas, even without a `response_format`."""
        return self.must_call or any(tool.is_strict for tool in self.tools)


@dataclass(frozen=True)
class TokenizeRequest:
    """A text or a chat gets `tokens` and `pieces`. Token ids get `text`."""

    source: TextOrIds | ChatRequest
    # For a text, the special tokens around it. For a chat, the start of the answer.
    is_framed: bool = True


@dataclass(frozen=True)
class TranscriptionRequest:
    """Its result also has `language`, `duration` and each field of the segments."""

    file: bytes
    # Or `translate`, into English.
    task: str


RequestBody = (
    EmbeddingRequest
    | RerankRequest
    | CompletionRequest
    | ChatRequest
    | TokenizeRequest
    | TranscriptionRequest
)
