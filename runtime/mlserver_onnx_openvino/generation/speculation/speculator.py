"""Decides which guesses each decoding step checks."""

import statistics
import time
import weakref
from collections import deque
from collections.abc import Iterator

from ...core.logs import logger, printable
from ..decoder import Decoder
from ..layout import CacheLayout
from ..sequence import Sequence
from .costs import Record, StepCosts
from .draft_model import DraftModel
from .lookup import PromptLookup

MAX_GUESSES = 11
# From a match of this length on, the look-up is a better guesser than a draft model.
_LONG_MATCH = 3
# A draft model's guess is right about this often, before it has told its probability.
_TYPICAL_CHANCE = 0.7


def allows_speculation(layout: CacheLayout) -> bool:
    """Whether a step of several tokens is known to leave a greedy text as it is."""
    return layout.takes_chunks and (layout.is_exact or layout.tie_margin > 0)


class _Guessers:
    """What is kept for one sequence."""

    def __init__(self) -> None:
        self.lookup = PromptLookup()
        self.lookup_record = Record()
        self.model: DraftModel | None = None
        self.model_record = Record()
        self.model_seconds = deque([0.0, 0.0], maxlen=9)
        # Whose guesses the current step checks, and the chance that it gave each.
        self.record = self.lookup_record
        self.chances: list[float] = []


class Speculator:
    """Makes the guesses for all of a model's sequences, on the engine's thread.

    A guess is made only if its chance, and that of all guesses before it, is worth its
    cost. The sampler still chooses every token, so no guess changes an answer.
    """

    def __init__(self, layout: CacheLayout, draft: Decoder | None) -> None:
        self._layout = layout
        self._draft = draft
        self._guessers = weakref.WeakKeyDictionary[Sequence, _Guessers]()
        self.costs = StepCosts()

    def propose(self, batch: list[Sequence]) -> list[list[int]]:
        """Returns the guesses for each sequence of a step."""
        cost = self.costs.of_a_guess(len(batch))
        # ONNX Runtime's attention extends a cache by several tokens only if that has a
        # single row.
        if cost >= 1 or (len(batch) > 1 and not self._layout.is_paged):
            return [[] for _ in batch]
        is_alone = len(batch) == 1
        return [self._propose_for(sequence, cost, is_alone) for sequence in batch]

    def note(self, sequence: Sequence, accepted: int) -> None:
        """Takes the number of a sequence's guesses that the step has accepted."""
        if guessers := self._guessers.get(sequence):
            guessers.record.note(guessers.chances, accepted)

    def _propose_for(
        self, sequence: Sequence, cost: float, is_alone: bool
    ) -> list[int]:
        sampling = sequence.spec.sampling
        # The step gives one more token than it was given guesses.
        limit = min(sampling.max_tokens - len(sequence.output_ids) - 1, MAX_GUESSES)
        # No margin protects a draw from the rounding of a longer run.
        is_seeded = sampling.temperature and sampling.seed is not None
        if limit < 1 or sampling.beams > 1 or (is_seeded and not self._layout.is_exact):
            return []
        guessers = self._guessers.get(sequence)
        if guessers is None:
            guessers = self._guessers[sequence] = _Guessers()
        guessers.lookup.extend(sequence.tokens_from(len(guessers.lookup)))
        match = guessers.lookup.longest_match(limit)
        guesses = []
        if not is_alone:
            # So the draft model has no more than one cache at a time.
            guessers.model = None
        elif match.length < _LONG_MATCH:
            guesses = self._from_model(guessers, sequence, limit, cost)
        if guesses:
            return guesses
        # The longer a repetition has lasted, the likelier it is to go on.
        lengths = range(match.length, match.length + limit)
        chances = (length / (length + _LONG_MATCH) for length in lengths)
        candidates = zip(match.continuation, chances, strict=False)
        return _likely_enough(guessers, guessers.lookup_record, candidates, cost, 0)

    def _from_model(
        self, guessers: _Guessers, sequence: Sequence, limit: int, cost: float
    ) -> list[int]:
        if self._draft is None:
            return []
        run_cost = self.costs.in_tokens(statistics.median(guessers.model_seconds))
        if guessers.model_record.corrected(_TYPICAL_CHANCE) <= cost + run_cost:
            return []
        model = guessers.model = guessers.model or DraftModel(self._draft)
        tokens = sequence.tokens

        def candidates() -> Iterator[tuple[int, float]]:
            guesses = model.guesses(tokens)
            for _ in range(limit):
                started = time.perf_counter()
                guess, chance = next(guesses)
                guessers.model_seconds.append(time.perf_counter() - started)
                if guess >= self._layout.vocabulary:
                    return
                yield guess, chance

        try:
            if not model.catch_up(tokens, limit):
                return []
            record = guessers.model_record
            return _likely_enough(guessers, record, candidates(), cost, run_cost)
        except Exception as error:  # No answer depends on the draft model.
            logger.warning("the draft model is dropped: %s", printable(str(error)))
            self._draft = None
            return []


def _likely_enough(
    guessers: _Guessers,
    record: Record,
    candidates: Iterator[tuple[int, float]],
    cost: float,
    run_cost: float,
) -> list[int]:
    """Takes candidates for as long as they pay. Making each costs `run_cost`."""
    guessers.record = record
    guessers.chances = []
    guesses = []
    all_right = 1.0
    for guess, chance in candidates:
        all_right *= record.corrected(chance)
        if not all_right > cost:
            break
        guesses.append(guess)
        guessers.chances.append(chance)
        if (
            run_cost
            and all_right * record.corrected(_TYPICAL_CHANCE) <= cost + run_cost
        ):
            break
    return guesses
