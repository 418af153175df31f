"""The tokenizer of Marian's translators, which has no form as a tokenizer.json."""

import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import NonNegativeInt, RootModel

from ...core.errors import LoadError
from ..files import refuse_placeholder
from .folder import parse

SOURCE_FILE = "source.spm"
_USUAL = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# A model with several target languages takes a code such as >>de<< before the text.
_LANGUAGE_CODE = re.compile(r">>.*?<<", re.DOTALL)


class MarianVocabulary:
    """A `Vocabulary`. SentencePiece splits a text, and vocab.json has the ids."""

    continues_words = True

    def __init__(
        self, source: Path, named: dict[str, str], has_two_vocabularies: bool
    ) -> None:
        # Only the extra `text` has this library, and Whisper reads its tokenizer with
        # the extra `audio` alone.
        from sentencepiece import SentencePieceProcessor

        self._ids = _read_ids(source.with_name("vocab.json"))
        target = "target_vocab.json" if has_two_vocabularies else "vocab.json"
        self._pieces = {n: p for p, n in _read_ids(source.with_name(target)).items()}
        try:
            refuse_placeholder(source)
            self._splitter = SentencePieceProcessor(model_proto=source.read_bytes())
        except (OSError, RuntimeError) as error:
            raise LoadError(f"{source} is not a valid tokenizer: {error}") from None
        texts = [named.get(role, usual) for role, usual in _USUAL.items()]
        if missing := [text for text in texts if text not in self._ids]:
            raise LoadError(f"vocab.json lacks the token {missing[0]!r}")
        self.end_id, self._unknown_id, self.pad_id = (self._ids[t] for t in texts)
        self.special_tokens = {self._ids[text]: text for text in texts}
        self.size = len(self._ids)
        self._special = re.compile(f"({'|'.join(map(re.escape, texts))})")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            [self._ids.get(piece, self._unknown_id) for piece in self._split(text)]
            for text in texts
        ]

    def decode(self, ids: Sequence[int], shows_special: bool = False) -> str:
        shown = (n for n in ids if shows_special or n not in self.special_tokens)
        return b"".join(map(self.bytes_of, shown)).decode().strip()

    def piece(self, token: int) -> str:
        return self._pieces.get(token, "")

    def bytes_of(self, token: int) -> bytes:
        return self.piece(token).replace("\u2581", " ").encode()

    def _split(self, text: str) -> list[str]:
        pieces = []
        for index, part in enumerate(self._special.split(text)):
            if index % 2:
                pieces.append(part)
                continue
            if code := _LANGUAGE_CODE.match(part):
                pieces.append(code[0])
                part = part[code.end() :]
            pieces += self._splitter.encode(part, out_type=str)
        return pieces


def _read_ids(path: Path) -> dict[str, int]:
    return parse(RootModel[dict[str, NonNegativeInt]], path).root
