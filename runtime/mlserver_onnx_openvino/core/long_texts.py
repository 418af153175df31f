"""Bounds the work of tokenising a text that is far longer than its model takes."""

from .errors import TextTooLong

# Few texts average over 6 characters a token, but a run of spaces or of letters can.
MAX_CHARACTERS_PER_TOKEN = 32
_MIN_CHARACTERS = 1 << 17
_MAX_CHARACTERS = 1 << 22


def max_characters_for(max_length: int) -> int:
    """Returns how much of a text is read, for a model that takes this many tokens."""
    enough = max(max_length * MAX_CHARACTERS_PER_TOKEN, _MIN_CHARACTERS)
    return min(enough, _MAX_CHARACTERS)


def too_many_characters(what: str, tokens: int, max_length: int) -> TextTooLong:
    return TextTooLong(
        f"{what} has {tokens} tokens in its first {max_characters_for(max_length)} "
        f"characters, which is as far as we read, and the model takes {max_length}"
    )
