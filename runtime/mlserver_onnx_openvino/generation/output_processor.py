"""The hook through which a task turns a sequence's tokens into its caller's reply."""

from collections.abc import Sequence
from typing import NamedTuple

from .outputs import CompletionDelta, FinishReason
from .sampler import Scores


class SampledToken(NamedTuple):
    id: int
    # This is set if log-probabilities were asked for.
    scores: Scores | None
    # It is one of the end tokens, and so no part of the text.
    is_end: bool
    # Why the engine ends the sequence with this token, if it does.
    finish_reason: FinishReason | None


class OutputProcessor:
    """Follows one sequence, on the engine's thread. This base passes on the ids."""

    @property
    def needs_prompt_scores(self) -> bool:
        """Whether the next prefill should be followed by `set_prompt_scores`."""
        return False

    def set_prompt_scores(self, scores: list[Scores]) -> None:
        """Takes the log-probabilities of each token of the prompt but the first."""

    def start(self) -> CompletionDelta | None:
        """Returns what comes before the first token, such as an echo of the prompt."""
        return None

    def would_stop(self, tokens: Sequence[int]) -> bool:
        """Whether `add` would end an output of these tokens. A beam search asks."""
        return False

    def add(self, token: SampledToken) -> CompletionDelta:
        """A delta with a `finish_reason` ends the sequence."""
        return CompletionDelta([token.id], finish_reason=token.finish_reason)

    def close(self) -> None:
        """The event loop calls this once the whole request has ended."""
