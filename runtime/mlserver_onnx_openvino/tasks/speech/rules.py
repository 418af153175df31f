"""Whisper's special tokens, and the logits processor that puts them in their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.tensors import Array
from ...generation.sampler import log_softmax


@dataclass(frozen=True)
class SpeechTokens:
    """The ids of the special tokens.

    Text comes before `end`, and timestamps after `no_times`.
    """

    end: int
    start: int
    # This token comes before a caller's prompt.
    previous: int
    no_speech: int
    no_times: int
    # The keys are language codes and task names. Both are empty for an English-only
    # model.
    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    # The first timestamp may be at most this many steps after the window's start.
    latest_first_time: int | None


class SpeechRules:
    """The logits processor for one sequence, with the rules of OpenAI's decoder.

    The sequence starts after Whisper's start token. `head` lists the tokens that each
    of the first positions may have, for the language and for the task. The processor
    also records how sure the model was.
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
        special = self._tokens
        generated = tokens[self._start :]
        if not generated:
            self.no_speech = float(np.exp(log_softmax(scores)[special.no_speech]))
        if len(generated) < len(self._head):
            allowed = list(self._head[len(generated)])
            kept = scores[allowed]
            scores[:] = -np.inf
            scores[allowed] = kept
            return
        body = generated[len(self._head) :]
        self._record_logprob(body)
        scores[list(special.suppressed)] = -np.inf
        if not body:
            scores[list(special.suppressed_first)] = -np.inf
        self._order_times(body, scores)
        self._last = log_softmax(scores)

    def mean_logprob(self, body: Sequence[int]) -> float:
        """Returns the mean log-probability of `body`, which has all tokens after the
        head.
        """
        self._record_logprob(body)
        return sum(self._logprobs.values()) / max(len(body), 1)

    def _record_logprob(self, body: Sequence[int]) -> None:
        """Records the last token's log-probability.

        A repeated call must not replace it.
        """
        if body:
            self._logprobs.setdefault(len(body), float(self._last[body[-1]]))

    def _order_times(self, body: Sequence[int], scores: Array) -> None:
        """Each segment has a timestamp at both ends, and time never goes back."""
        special = self._tokens
        first_timestamp = self._tokens.no_times + 1
        scores[special.no_times] = -np.inf
        if not body:
            scores[:first_timestamp] = -np.inf
            if special.latest_first_time is not None:
                scores[first_timestamp + special.latest_first_time + 1 :] = -np.inf
            return
        has_closed = (
            body[-1] >= first_timestamp and len(body) > 1 and body[-2] < first_timestamp
        )
        if has_closed:
            scores[: special.end] = -np.inf
        elif body[-1] >= first_timestamp:
            scores[first_timestamp:] = -np.inf
        latest = next(token for token in reversed(body) if token >= first_timestamp)
        earliest = latest if has_closed else latest + 1
        scores[first_timestamp:earliest] = -np.inf
        # All timestamps together compete with the likeliest other token.
        if (
            np.logaddexp.reduce(scores[first_timestamp:])
            > scores[:first_timestamp].max()
        ):
            scores[:first_timestamp] = -np.inf
