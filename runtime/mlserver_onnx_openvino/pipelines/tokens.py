"""Text to padded token ids, with the model's own tokenizer.json."""

import json
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from ..core.errors import InvalidRequest, LoadError
from ..core.files import read_text, refuse_placeholder
from ..core.tensors import Array, Tensors, TensorSpec
from .base import Pipeline

_DEFAULT_LENGTH = 512
# Short texts are padded, so the size limit does not bound their tensors.
_MOST_TEXTS = 1024
# Far more than any token spans. The rest of a longer text would be cut off anyway.
_CHARACTERS_PER_TOKEN = 256
FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}


class Tokens:
    def __init__(self, pipeline: Pipeline, max_length: int | None) -> None:
        self._specs = {
            spec.name: spec for spec in pipeline.graph_inputs if spec.name in FIELDS
        }
        ids = self._specs.get("input_ids")
        if ids is None or len(ids.shape or ()) != 2:
            raise LoadError(
                "the pipeline needs a graph whose input 'input_ids' has rank 2"
            )
        path = pipeline.file("tokenizer.json")
        refuse_placeholder(path)
        text = read_text(path)
        self._tokenizer = Tokenizer.from_str(text)
        stored = json.loads(text)
        self._rows, self._width = ids.shape or (-1, -1)
        limit = max_length or (stored.get("truncation") or {}).get(
            "max_length", _DEFAULT_LENGTH
        )
        self._limit: int = (
            limit if self._width == -1 else min(max_length or self._width, self._width)
        )
        known = (self._tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
        guess = next((found for found in known if found is not None), 0)
        self._pad_id: int = (stored.get("padding") or {}).get("pad_id", guess)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._limit)

    def encode(
        self, texts: Array, input_name: str, *, step: int
    ) -> tuple[Tensors, list[int]]:
        """The graph's token inputs, padded to a multiple of `step`, and each length."""
        fewest, most = (
            (1, _MOST_TEXTS) if self._rows == -1 else (self._rows, self._rows)
        )
        if not fewest <= len(texts) <= most:
            raise InvalidRequest(
                f"input {input_name!r}: expected {fewest} to {most} texts, "
                f"got {len(texts)}"
            )
        try:
            decoded = [
                text.decode()[: self._limit * _CHARACTERS_PER_TOKEN] for text in texts
            ]
        except UnicodeDecodeError:
            raise InvalidRequest(f"input {input_name!r}: expected UTF-8 text") from None
        encodings = [self._tokenizer.encode(text) for text in decoded]
        lengths = [len(encoding) for encoding in encodings]
        longest = max(1, *lengths)
        width = (
            min(longest + -longest % step, self._limit)
            if self._width == -1
            else self._width
        )
        tensors = {}
        for name, spec in self._specs.items():
            filler = self._pad_id if name == "input_ids" else 0
            tensors[name] = np.full((len(texts), width), filler, spec.dtype)
            for row, encoding in zip(tensors[name], encodings, strict=True):
                row[: len(encoding)] = getattr(encoding, FIELDS[name])
        return tensors, lengths

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))


def other_inputs(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.name not in FIELDS]
