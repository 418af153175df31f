"""What a generated text has besides its content."""

from dataclasses import dataclass, field
from typing import NamedTuple


class TokenLogprob(NamedTuple):
    # A token may be only part of a character.
    token: bytes
    # None for a prompt's first token.
    logprob: float | None
    # The most likely tokens at its place, best first.
    top: list[tuple[bytes, float]]


class ToolCall(NamedTuple):
    # Its place among the calls of its answer.
    number: int
    id: str
    name: str
    # A JSON object.
    arguments: str


@dataclass(slots=True)
class Details:
    """For a whole text, or for its part in one event of a stream."""

    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.calls or self.logprobs)

    def extend(self, later: "Details") -> None:
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.logprobs += later.logprobs
