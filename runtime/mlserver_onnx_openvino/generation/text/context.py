"""How many tokens a sequence may have: by the model's positions, and by memory."""

import bisect
from dataclasses import dataclass

from ...core.errors import TextTooLong
from ..decoder import Prompt
from ..layout import CacheLayout


@dataclass(frozen=True)
class Context:
    layout: CacheLayout
    # The most tokens of a prompt, and of the decoder's whole sequence.
    max_prompt_tokens: int
    max_sequence_tokens: int
    cache_bytes: int

    def room_after(self, prompt: Prompt, beams: int = 1) -> int:
        """Returns how many tokens can be generated.

        Raises `TextTooLong` if none can.
        """
        prompt_length = len(prompt.encoder_inputs or prompt.tokens)
        start = len(prompt.tokens)
        if prompt_length > self.max_prompt_tokens:
            raise TextTooLong(
                f"the prompt has {prompt_length} tokens, and the model's context has "
                f"{self.max_prompt_tokens}"
            )

        def size(length: int) -> int:
            return beams * self.layout.row_bytes(length, len(prompt.encoder_inputs))

        if size(start) > self.cache_bytes:
            raise TextTooLong(
                f"the prompt's {prompt_length} tokens need {size(start)} bytes of "
                f"cache, over the limit of {self.cache_bytes} (the pipeline's "
                "`max_cache_bytes`)"
            )
        # The last generated token is never read, so it needs no room.
        lengths = range(start, max(self.max_sequence_tokens, start + 1))
        return bisect.bisect_right(lengths, self.cache_bytes, key=size)


def max_tokens_within(layout: CacheLayout, cache_bytes: int) -> int:
    """The most tokens whose cache fits in the budget."""
    lengths = range(1, 2**31)
    return bisect.bisect_right(
        lengths, cache_bytes, key=lambda n: layout.row_bytes(n, 1)
    )
