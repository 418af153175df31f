"""How the tokens of one sequence are chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..core.tensors import Array

# A processor takes all tokens so far, including the prompt's, and changes the next
# token's scores in place. It follows one sequence, and may be called again with the
# same tokens.
LogitsProcessor = Callable[[Sequence[int], Array], None]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    # 0 means greedy decoding: the most likely token is always taken.
    temperature: float = 0.0
    # 0 means no limit.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    # These sequences of tokens must never be generated, and these tokens must not come
    # first.
    banned: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()
    forced_first: int | None = None
    forced_last: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # Each pair has a token, and what is added to its logit.
    logit_bias: tuple[tuple[int, float], ...] = ()
    # The task's own processors, such as a grammar. They run after the built-in ones.
    extra_processors: tuple["ProcessorFactory", ...] = ()
    # The next three matter only with several beams.
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalises: bool = False
    # The index of this sequence among the choices for its prompt.
    choice: int = 0
    top_logprobs: int | None = None


# Makes the processor for one sequence, from its parameters and its prompt's length. It
# returns None if these parameters need no such processor.
ProcessorFactory = Callable[[SamplingParams, int], LogitsProcessor | None]
