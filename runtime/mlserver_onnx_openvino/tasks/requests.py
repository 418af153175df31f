"""The requests of OpenAI's and Cohere's routes, which hold no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.messages import Reply, RequestBody
from ..generation.chat.requests import ChatRequest
from ..generation.text.requests import TextOrIds


@dataclass(frozen=True)
class EmbeddingRequest(RequestBody):
    texts: Sequence[TextOrIds]
    # Cohere's word for what the texts are, which chooses among the model's prompts.
    input_type: str | None = None


@dataclass(frozen=True)
class RerankRequest(RequestBody):
    """Its scores run from 0 to 1, whatever the model's own activation is."""

    query: str
    documents: Sequence[str]


@dataclass(frozen=True)
class TokenizeRequest(RequestBody):
    """A text or a chat gets `tokens` and `pieces`. Token ids get `text`."""

    source: TextOrIds | ChatRequest
    # For a text, the special tokens around it. For a chat, the start of the answer.
    is_framed: bool = True


@dataclass(frozen=True)
class TranscriptionRequest(RequestBody):
    """Its result also has `language`, `duration` and each field of the segments."""

    file: bytes
    # Or `translate`, into English.
    task: str


@dataclass(frozen=True)
class Tokenization(Reply):
    """The reply to a `TokenizeRequest`. Token ids get only `text`."""

    ids: Sequence[int] = ()
    pieces: Sequence[str] = ()
    text: str = ""

    def estimated_bytes(self) -> int:
        return 32 * len(self.ids) + len(self.text)
