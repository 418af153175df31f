"""Beam search. It keeps and ranks its hypotheses as transformers does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.tensors import Array
from .logits_processors import processors_for
from .sampler import Scores, log_softmax, no_token_is_possible, scores_of
from .sampling_params import SamplingParams


class Beam(NamedTuple):
    ids: tuple[int, ...] = ()
    score: float = 0.0
    # The index of the running beam that this one continues.
    parent: int = 0
    # This has an entry for each token, if log-probabilities were asked for.
    scores: tuple[Scores, ...] = ()


class BeamSearch:
    """Call `advance` with logits for each running beam, until it returns one."""

    def __init__(
        self,
        options: SamplingParams,
        prompt: Sequence[int],
        has_stop_string: Callable[[Sequence[int]], bool],
    ) -> None:
        self._options = options
        self._prompt = prompt
        self._has_stop = has_stop_string
        self.running = [Beam()]
        self._finished = list[Beam]()

    def advance(self, logits: Array) -> Beam | None:
        options = self._options
        length = len(self.running[0].ids) + 1
        pairs = zip(self.running, logits, strict=True)
        totals = np.concatenate([self._totals(beam, row) for beam, row in pairs])
        # Take enough candidates to fill all beams, even if each beam has every end
        # token among them.
        count = min(max(2, 1 + len(options.end_tokens)) * options.beams, len(totals))
        best = np.argpartition(-totals, count - 1)[:count]
        best = best[np.lexsort((best, -totals[best]))]
        running = list[Beam]()
        for rank, index in enumerate(best[np.isfinite(totals[best])].tolist()):
            if len(running) >= options.beams:
                break
            parent, token = divmod(index, logits.shape[1])
            ids, _, _, scores = self.running[parent]
            if options.top_logprobs is not None:
                scores += (scores_of(logits[parent], token, options.top_logprobs),)
            beam = Beam((*ids, token), float(totals[index]), parent, scores)
            ends = token in options.end_tokens or length == options.max_tokens
            if not (ends or self._has_stop(beam.ids)):
                running.append(beam)
            elif rank < options.beams:
                score = beam.score / length**options.length_penalty
                self._finished.append(beam._replace(score=score))
        self._finished.sort(key=lambda beam: -beam.score)
        del self._finished[options.beams :]
        self.running = running[: options.beams]
        if self.running and self._can_improve(length):
            return None
        if not self._finished:
            raise no_token_is_possible(logits)
        return self._finished[: options.choice + 1][-1]

    def _totals(self, beam: Beam, logits: Array) -> Array:
        scores = log_softmax(logits)
        tokens = [*self._prompt, *beam.ids]
        # A processor follows one sequence, and a beam may have several children.
        for process in processors_for(self._options, len(self._prompt)):
            process(tokens, scores)
        if self._options.renormalises and np.isfinite(scores.max()):
            scores = log_softmax(scores)
        return scores + np.float32(beam.score)

    def _can_improve(self, length: int) -> bool:
        options = self._options
        if len(self._finished) < options.beams:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = options.max_tokens
        best = self.running[0].score / length**options.length_penalty
        return options.early_stopping is not True and best > self._finished[-1].score
