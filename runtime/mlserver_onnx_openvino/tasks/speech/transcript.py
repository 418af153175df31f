"""The reply to a request for transcriptions."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.messages import Reply

# Roughly what a segment takes in OpenAI's `verbose_json`.
_BYTES_PER_SEGMENT = 512
_BYTES_PER_WORD = 64


@dataclass(frozen=True)
class Segment:
    """As in OpenAI's `verbose_json`. The times are seconds."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Word(NamedTuple):
    # It has its punctuation, and any space before it.
    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Transcript:
    """What is said in one file."""

    segments: list[Segment]
    # The English name of the text's language. It is empty if nobody speaks.
    language: str
    seconds: float
    # These are there only if they were asked for.
    words: list[Word] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


@dataclass(frozen=True)
class Transcripts(Reply):
    """One transcript for each file of the request."""

    files: list[Transcript]

    def estimated_bytes(self) -> int:
        return sum(
            _BYTES_PER_SEGMENT * len(file.segments) + _BYTES_PER_WORD * len(file.words)
            for file in self.files
        )


@dataclass(frozen=True)
class NewSegments(Reply):
    """A part of a stream. Its last part is the whole of `Transcripts`."""

    segments: list[Segment]

    def estimated_bytes(self) -> int:
        return _BYTES_PER_SEGMENT * len(self.segments)
