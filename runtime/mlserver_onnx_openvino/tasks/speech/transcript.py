"""The reply to a request for transcriptions."""

from dataclasses import dataclass

from ...core.messages import Reply

# Roughly what a segment takes in OpenAI's `verbose_json`.
_BYTES_PER_SEGMENT = 512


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


@dataclass(frozen=True)
class Transcript:
    """What is said in one file."""

    segments: list[Segment]
    # The English name of the text's language. It is empty if nobody speaks.
    language: str
    seconds: float

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


@dataclass(frozen=True)
class Transcripts(Reply):
    """One transcript for each file of the request."""

    files: list[Transcript]

    def estimated_bytes(self) -> int:
        return _BYTES_PER_SEGMENT * sum(len(file.segments) for file in self.files)
