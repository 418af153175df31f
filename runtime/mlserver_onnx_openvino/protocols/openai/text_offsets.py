"""Where each token lies in a completion's text, for `text_offset`."""

import codecs

from ...generation.outputs import TokenLogprob


class TextOffsets:
    """Follows one choice, whose text and tokens may come in parts."""

    def __init__(self) -> None:
        # A character may be spread over several tokens.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._offset = 0

    def add(self, text: str, entries: list[TokenLogprob]) -> list[int]:
        """The index of the character at which each of these tokens starts."""
        self._text += text
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += self._length_in_text(self._decoder.decode(entry.token))
        return offsets

    def _length_in_text(self, token: str) -> int:
        in_text = self._text[self._offset : self._offset + len(token)]
        # A stream may still hold back the text of its last tokens.
        if token.startswith(in_text):
            return len(token)
        # Decoding drops the space before a text's first word, and special tokens.
        return (
            len(token) - 1 if token[0] == " " and in_text.startswith(token[1:]) else 0
        )
