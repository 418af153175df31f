"""Whisper's special tokens, and the logits processor that puts them in their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.tensors import Array
from ...generation.sampler import log_softmax


@dataclass(frozen=True)
class SpeechTokens:
    """Their ids. Those of text come before `end`, and timestamps after `no_times`."""

    end: int
    start: int
    # It comes before a caller's prompt.
    previous: int
    no_speech: int
    no_times: int
    # By code and by name. Both are empty for a model that knows only English.
    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    # How many timestamps the first may be later than the window's start.
    latest_first_time: int | None


class SpeechRules:
    """For one sequence, which starts after Whisper's start token. It follows the rules
    of OpenAI's decoder, and notes how sure the model was.

    `head` has the tokens that each of the first positions may have: those of the
    language and of the task.
    """

    def __init__(
        self, tokens: SpeechTokens, head: Sequence[Sequence[int]], start: int
    ) -> None:
        self._tokens = tokens
        self._head = head
        self._start = start
        self.no_speech = 0.0
        self._logprobs: dict[int, float] = {}
        self._last = np.zeros(0, np.float32)

    def __call__(self, tokens: Sequence[int], scores: Array) -> None:
        own = self._tokens
        made = tokens[self._start :]
        if not made:
            self.no_speech = float(np.exp(log_softmax(scores)[own.no_speech]))
        if len(made) < len(self._head):
            allowed = list(self._head[len(made)])
            kept = scores[allowed]
            scores[:] = -np.inf
            scores[allowed] = kept
            return
        body = made[len(self._head) :]
        self._note(body)
        scores[list(own.suppressed + own.suppressed_first * (not body))] = -np.inf
        self._order_times(body, scores)
        self._last = log_softmax(scores)

    def mean_logprob(self, body: Sequence[int]) -> float:
        """Call it with all that came after the head."""
        self._note(body)
        return sum(self._logprobs.values()) / max(len(body), 1)

    def _note(self, body: Sequence[int]) -> None:
        """A position may be asked for twice, and the first time has its token's."""
        if body:
            self._logprobs.setdefault(len(body), float(self._last[body[-1]]))

    def _order_times(self, body: Sequence[int], scores: Array) -> None:
        """Each segment has a timestamp at both ends, and time never goes back."""
        own = self._tokens
        zero = self._tokens.no_times + 1
        scores[own.no_times] = -np.inf
        if not body:
            scores[:zero] = -np.inf
            if own.latest_first_time is not None:
                scores[zero + own.latest_first_time + 1 :] = -np.inf
            return
        has_closed = body[-1] >= zero and len(body) > 1 and body[-2] < zero
        if has_closed:
            scores[: own.end] = -np.inf
        elif body[-1] >= zero:
            scores[zero:] = -np.inf
        latest = next(token for token in reversed(body) if token >= zero)
        scores[zero : latest + (not has_closed)] = -np.inf
        # All timestamps together compete with the likeliest other token.
        if np.logaddexp.reduce(scores[zero:]) > scores[:zero].max():
            scores[:zero] = -np.inf
