"""Works out from the latest runs how likely a guess must be to pay for itself."""

import statistics
from collections import deque

# A run of this many tokens is bound by its arithmetic, and so shows what one more
# costs.
_LONG_RUN_TOKENS = 16
# A guess costs more than a token of a prompt, as it needs logits too.
_LOGITS_FACTOR = 1.25
# Before the first long run, a guess is taken to cost this share of a step.
_ASSUMED_SHARE = 1 / 8
# With its guesses, a sequence reads about this many tokens in a step.
_TYPICAL_TOKENS = 3


class StepCosts:
    """These times decide only how much is guessed, and so never change an answer."""

    def __init__(self) -> None:
        self._token_seconds = deque[float](maxlen=5)
        # These are the new tokens and the seconds of each of the latest decoding steps.
        self._steps = deque[tuple[int, float]](maxlen=8)

    def note_run(self, tokens: int, seconds: float) -> None:
        if tokens >= _LONG_RUN_TOKENS:
            self._token_seconds.append(seconds / tokens)

    def note_decoding(self, new_tokens: int, seconds: float) -> None:
        self._steps.append((new_tokens, seconds))

    def in_tokens(self, seconds: float) -> float:
        """How many tokens the engine makes in that time, at its present speed."""
        spent = sum(each for _, each in self._steps)
        return seconds * sum(count for count, _ in self._steps) / spent if spent else 0

    def of_a_guess(self, sequences: int) -> float:
        """What it costs to check one guess, in tokens. A right one gains one token.

        In a full batch this reaches 1, and so no guess pays.
        """
        if not (self._token_seconds and self._steps):
            return sequences * _ASSUMED_SHARE
        token_seconds = statistics.median(self._token_seconds) * _LOGITS_FACTOR
        step_seconds = statistics.fmean(seconds for _, seconds in self._steps)
        # While a step waits for its weights, it can do some more arithmetic for free.
        busy_share = token_seconds * sequences * _TYPICAL_TOKENS / step_seconds
        return self.in_tokens(token_seconds * min(busy_share, 1))


class Record:
    """Corrects the chances that a guesser claims, by its record in one sequence."""

    # It starts as if this many of its guesses had been as good as it claimed.
    _PRIOR = 2.0

    def __init__(self) -> None:
        self._right = self._PRIOR
        self._expected = self._PRIOR

    def corrected(self, chance: float) -> float:
        return min(chance * self._right / self._expected, (1 + chance) / 2)

    def note(self, chances: list[float], accepted: int) -> None:
        """The guesses after the first wrong one were never judged."""
        self._right += accepted
        self._expected += sum(chances[: accepted + 1])
