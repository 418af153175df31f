"""What the scheduler plans, and the engine runs."""

from dataclasses import dataclass, field

from .cache_manager import NO_PREFIX, CachedPrefix
from .sequence import Sequence


@dataclass(slots=True)
class Feed:
    """What one sequence reads in a step.

    In a prefill, that is a chunk of its prompt. In decoding, it is its last token, and
    then any draft.
    """

    sequence: Sequence
    # The tokens of each of its rows.
    tokens: list[list[int]]
    # How many of the last positions need logits.
    logits_to_keep: int = 1
    # The last tokens of the row are these guesses.
    draft: list[int] = field(default_factory=list)
    # These entries go into the sequence's cache before the run.
    prefix: CachedPrefix = NO_PREFIX


# One run of the decoder. With a paged cache, it may mix any feeds. Otherwise it has one
# prefill, or sequences that read equally many tokens.
Step = list[Feed]
