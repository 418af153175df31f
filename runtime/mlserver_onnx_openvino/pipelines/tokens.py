"""Text to token ids, and token ids to a graph's inputs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import InvalidRequest, LoadError
from ..core.tensors import Array, Tensors, TensorSpec
from ..scheduling.texts import Text
from .common import BuiltIn
from .hub.config import Config
from .hub.tokenizer import read_tokenizer

FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# Only the part of a long text that can be kept is tokenised. It is cut in the middle of
# a word, so it has to give this many tokens more than are kept.
_CHARACTERS_A_TOKEN, _SPARE_TOKENS, _MOST_CHARACTERS = 12, 128, 1 << 21


class Tokens:
    """Any thread may use it."""

    def __init__(
        self, pipeline: BuiltIn, config: Config, max_length: int | None
    ) -> None:
        self._specs = {s.name: s for s in pipeline.graph_inputs if s.name in FIELDS}
        ids = self._specs.get("input_ids")
        if ids is None or len(ids.shape or ()) != 2:
            raise LoadError(
                "the pipeline needs a graph whose input 'input_ids' has rank 2"
            )
        setup = read_tokenizer(pipeline.folders, config)
        self._tokenizer, self._cuts_left = setup.tokenizer, setup.cuts_left
        self._pad_id, self._first_position = setup.pad_id, config.first_position
        # Each is -1 unless the graph fixes it.
        self.rows, self.width = ids.shape or (-1, -1)
        of_graph = [limit.longest for limit in pipeline.plan.guards.length_limits]
        of_graph += [self.width] * (self.width > 0)
        self.max_length = min([max_length or setup.max_length, *of_graph])
        self._templates = setup.templates
        if self.max_length < len(self._templates[1]):
            raise LoadError(
                f"a max_length of {self.max_length} leaves no room for a text"
            )

    def tokenise(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens. Of a long text, only enough for `assemble`."""
        enough = self.max_length + _SPARE_TOKENS
        found = self._encode(texts, characters := enough * _CHARACTERS_A_TOKEN)
        for index, text in enumerate(texts):
            size = characters
            while len(text) > size and len(found[index]) < enough:
                if size > _MOST_CHARACTERS:
                    raise InvalidRequest(
                        f"a text has {len(found[index])} tokens in {size} characters"
                    )
                (found[index],) = self._encode([text], size := size * 4)
        return found

    def assemble(self, parts: Sequence[Sequence[int]], may_cut: bool = True) -> Text:
        """One text or a pair, within the length and with the special tokens."""
        template = self._templates[len(parts)]
        room = self.max_length - len(template) + len(parts)
        lengths = [len(part) for part in parts]
        if sum(lengths) > room:
            if not may_cut or room < len(parts):
                raise InvalidRequest(
                    f"it is longer than the model's {self.max_length} tokens"
                    + (", and `truncate` is false" if not may_cut else "")
                )
            lengths = _longest_first(lengths, room)
        ids: list[int] = []
        types: list[int] = []
        for token, kind, part in template:
            if part is None:
                ids.append(token)
            elif self._cuts_left:
                ids += parts[part][len(parts[part]) - lengths[part] :]
            else:
                ids += parts[part][: lengths[part]]
            types += [kind] * (len(ids) - len(types))
        return Text(np.array(ids, np.int32), np.array(types, np.int8))

    def without_specials(self, ids: Sequence[int]) -> Sequence[int]:
        """A caller's own ids, which may or may not have the special tokens already."""
        size = self._tokenizer.get_vocab_size()
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InvalidRequest(
                f"expected token ids from 0 to {size - 1}. These are of another "
                "tokenizer: send text instead. In LangChain, set "
                "check_embedding_ctx_length=False"
            )
        template = self._templates[1]
        at = next(index for index, entry in enumerate(template) if entry[2] == 0)
        before, after = (
            [t for t, _, _ in x] for x in (template[:at], template[at + 1 :])
        )
        ids = ids[len(before) :] if list(ids[: len(before)]) == before else ids
        end = len(ids) - len(after)
        return ids[:end] if list(ids[end:]) == after else ids

    def leading_tokens(self, prefix: str) -> int:
        """How many of a text's first tokens are its prefix, or come before that."""
        specials = itertools.takewhile(
            lambda entry: entry[2] is None, self._templates[1]
        )
        return len(list(specials)) + len(self.tokenise([prefix])[0])

    def collate(self, texts: Sequence[Text]) -> Tensors:
        """The graph's inputs. Copies of the last text fill any fixed number of rows."""
        texts = [*texts, *[texts[-1]] * (self.rows - len(texts))]
        width = max(1, self.width, *(len(text.ids) for text in texts))
        tensors = {
            name: np.zeros((len(texts), width), spec.dtype)
            for name, spec in self._specs.items()
        }
        tensors["input_ids"].fill(self._pad_id)
        positions = np.arange(width) + self._first_position
        for row, text in enumerate(texts):
            count = len(text.ids)
            values: tuple[Any, ...] = (text.ids, 1, text.types, positions[:count])
            for name, value in zip(FIELDS, values, strict=True):
                if name in tensors:
                    tensors[name][row, :count] = value
        return tensors

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _encode(self, texts: Sequence[str], characters: int) -> list[list[int]]:
        cut = [t[-characters:] if self._cuts_left else t[:characters] for t in texts]
        # Unlike `encode`, this releases the GIL.
        found = self._tokenizer.encode_batch_fast(cut, add_special_tokens=False)
        return [encoding.ids for encoding in found]


def decoded(texts: Array, name: str) -> list[str]:
    try:
        return [text.decode() for text in texts]
    except UnicodeDecodeError:
        raise InvalidRequest(f"input {name!r}: expected UTF-8 text") from None


def other_inputs(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.name not in FIELDS]


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The longer text loses tokens first, and keeps the odd one."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    is_first_longer = lengths[0] > lengths[1]
    return [room - shorter, shorter] if is_first_longer else [shorter, room - shorter]
