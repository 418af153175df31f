"""What a generation produces."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..core.messages import Reply

FinishReason = Literal["stop", "length", "tool_calls"]
# Roughly what a choice, and a token with its alternatives, take in an encoded reply.
_BYTES_PER_CHOICE = 512
_BYTES_PER_LOGPROB = 1024


class TokenLogprob(NamedTuple):
    # A token may be only part of a character.
    token: bytes
    # None for a prompt's first token.
    logprob: float | None
    # These are the most likely tokens at this position, best first.
    top: list[tuple[bytes, float]]


class ToolCall(NamedTuple):
    """A call, or in a stream the piece of it that is new."""

    # The index of the call among the calls of its answer.
    number: int
    id: str
    name: str
    # The pieces add up to a JSON object, if the last one is complete.
    arguments: str
    is_complete: bool = True


@dataclass(slots=True)
class CompletionDelta:
    """What one sequence has produced: in all, or since the last part of a stream."""

    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    # This is set only in the sequence's last delta.
    finish_reason: FinishReason | None = None
    # The stop string that ended the sequence, if one did.
    stop_text: str | None = None

    @property
    def is_visible(self) -> bool:
        """Whether it has anything for a caller. Half a character is not yet text."""
        return bool(
            self.text
            or self.finish_reason
            or self.reasoning
            or self.calls
            or self.logprobs
        )

    def extend(self, later: "CompletionDelta") -> None:
        self.token_ids += later.token_ids
        self.text += later.text
        self.reasoning += later.reasoning
        self.reasoning_tokens += later.reasoning_tokens
        self.add_calls(later.calls)
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stop_text = later.stop_text

    def add_calls(self, pieces: list[ToolCall]) -> None:
        for piece in pieces:
            if self.calls and self.calls[-1].number == piece.number:
                arguments = self.calls.pop().arguments + piece.arguments
                piece = piece._replace(arguments=arguments)
            self.calls.append(piece)


@dataclass(slots=True)
class GenerationOutput(Reply):
    """The reply to a request to generate, or one part of its stream."""

    # How many sequences the request has.
    count: int
    # The sequences that have produced something, by their index in the request.
    deltas: dict[int, CompletionDelta] = field(default_factory=dict)

    def all_deltas(self) -> list[CompletionDelta]:
        """One for each sequence, in order. Some may be empty."""
        return [
            self.deltas.get(index) or CompletionDelta() for index in range(self.count)
        ]

    def estimated_bytes(self) -> int:
        size = self.count * _BYTES_PER_CHOICE
        for delta in self.deltas.values():
            size += len(delta.text) + len(delta.reasoning)
            size += sum(len(call.arguments) for call in delta.calls)
            size += len(delta.logprobs) * _BYTES_PER_LOGPROB
        return size
