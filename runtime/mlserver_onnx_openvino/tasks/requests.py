"""The requests of the routes other than V2's, which hold no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.messages import Reply, RequestBody
from ..generation.chat.requests import ChatRequest
from ..generation.text.requests import TextOrIds


@dataclass(frozen=True)
class EmbeddingRequest(RequestBody):
    texts: Sequence[TextOrIds]
    # This is Cohere's name for the role of the texts. It selects one of the model's
    # prompts.
    input_type: str | None = None


@dataclass(frozen=True)
class RerankRequest(RequestBody):
    """Asks for scores from 0 to 1, whatever the model's own activation is."""

    # One query for all documents, or one for each.
    queries: Sequence[str]
    documents: Sequence[str]
    # The graph's own numbers are wanted instead.
    wants_logits: bool = False


@dataclass(frozen=True)
class TokenizeRequest(RequestBody):
    """Asks for the tokens of a text or a chat, or for the text of token ids."""

    source: TextOrIds | ChatRequest
    # This adds the special tokens around a text, or the start of the answer to a chat.
    is_framed: bool = True


@dataclass(frozen=True)
class TranscriptionRequest(RequestBody):
    """Asks for the transcript of one file."""

    file: bytes
    # This is `transcribe`, or `translate` for a text in English.
    task: str | None = None
    has_word_times: bool = False
    # Each segment is also sent as a part of its own, once it is final.
    is_streamed: bool = False


@dataclass(frozen=True)
class Tokenization(Reply):
    """The reply to a `TokenizeRequest`. Token ids get only `text`."""

    ids: Sequence[int] = ()
    pieces: Sequence[str] = ()
    text: str = ""

    def estimated_bytes(self) -> int:
        return 32 * len(self.ids) + len(self.text)
