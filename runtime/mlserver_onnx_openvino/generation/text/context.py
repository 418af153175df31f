"""How many tokens a sequence may have: by the model's positions, and by memory."""

import bisect
from dataclasses import dataclass

from ...core.errors import TextTooLong
from ..decoder import Prompt
from ..layout import CacheLayout


@dataclass(frozen=True)
class Context:
    layout: CacheLayout
    # The most tokens of a prompt, and of all that the decoder reads.
    longest_prompt: int
    longest_sequence: int
    cache_bytes: int

    def room_after(self, prompt: Prompt, beams: int = 1) -> int:
        """How many tokens can be made. Raises `InvalidRequest` if none can."""
        sent = len(prompt.encoder_inputs or prompt.tokens)
        start = len(prompt.tokens)
        if sent > self.longest_prompt:
            raise TextTooLong(
                f"the prompt has {sent} tokens, and the model's context has "
                f"{self.longest_prompt}"
            )

        def size(length: int) -> int:
            return beams * self.layout.row_bytes(length, len(prompt.encoder_inputs))

        if size(start) > self.cache_bytes:
            raise TextTooLong(
                f"the prompt's {sent} tokens need {size(start)} bytes of cache, over "
                f"the limit of {self.cache_bytes} (the pipeline's `max_cache_bytes`)"
            )
        # The last token that is made is never read.
        lengths = range(start, max(self.longest_sequence, start + 1))
        return bisect.bisect_right(lengths, self.cache_bytes, key=size)


def longest_within(layout: CacheLayout, cache_bytes: int) -> int:
    """The most tokens whose cache fits in the budget."""
    lengths = range(1, 2**31)
    return bisect.bisect_right(
        lengths, cache_bytes, key=lambda n: layout.row_bytes(n, 1)
    )
