"""Text to token ids, and token ids to a graph's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...config.exports import is_cache
from ...config.hub.model_config import Config
from ...config.hub.tokenizer import read_tokenizer
from ...core.errors import InvalidRequest, LoadError, TextTooLong
from ...core.long_texts import max_characters_for, too_many_characters
from ...core.tensors import Tensors, TensorSpec
from ...scheduling.tokens import Text
from ..base import TaskModel

FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# Only the part of a long text that can be kept is tokenised. It is cut in the middle of
# a word, so it has to give this many tokens more than are kept.
_FIRST_GUESS_CHARACTERS_PER_TOKEN = 12
_SPARE_TOKENS = 128
# The longest text if neither a file nor the graph has a limit. Attention's memory grows
# with the square of the length, so there has to be one.
_DEFAULT_LENGTH = 512
_HOW_TO_CUT = "To have it cut, set `truncate: true` in the request or in the pipeline"


class Tokens:
    """Tokenises texts and makes a graph's inputs of them. Any thread may use it."""

    def __init__(
        self, model: TaskModel, config: Config, max_length: int | None
    ) -> None:
        self._specs = {
            s.name: s for s in model.plan.signature.inputs if s.name in FIELDS
        }
        ids = self._specs.get("input_ids")
        if ids is None or len(ids.shape or ()) != 2:
            raise LoadError(
                "the pipeline needs a graph whose input 'input_ids' has rank 2"
            )
        setup = read_tokenizer(model.folders, config)
        self.setup = setup
        self._vocabulary = setup.vocabulary
        self._cuts_left = setup.cuts_left
        self._frame = setup.frame
        self.decode = setup.vocabulary.decode
        self._caches = [s for s in model.plan.signature.inputs if is_cache(s.name)]
        self._pad_id = setup.pad_id
        self._first_position = config.first_position
        # Each is -1 unless the graph fixes it.
        self.rows, self.width = ids.shape or (-1, -1)
        graph_limits = [limit.longest for limit in model.plan.guards.length_limits]
        if self.width > 0:
            graph_limits.append(self.width)
        stated = max_length or setup.max_length or setup.saved_length or _DEFAULT_LENGTH
        self.max_length = min([stated, *graph_limits])
        self._templates = setup.templates
        if self.max_length < len(self._templates[1]):
            raise LoadError(
                f"a max_length of {self.max_length} leaves no room for a text"
            )

    def tokenise(self, texts: Sequence[str], length: int = 0) -> list[list[int]]:
        """Returns token ids without special tokens.

        Of a long text, it tokenises only enough to cut it or to show that it is too
        long. `length` is how many tokens are needed, if that is more than the model
        takes.
        """
        length = max(length, self.max_length)
        enough = length + _SPARE_TOKENS
        max_characters = max_characters_for(length)
        first = min(enough * _FIRST_GUESS_CHARACTERS_PER_TOKEN, max_characters)
        ids = self._encode(texts, first)
        for index, text in enumerate(texts):
            size = first
            while len(text) > size and len(ids[index]) < enough:
                if size == max_characters:
                    count = len(ids[index])
                    raise too_many_characters("a text", count, length)
                size = min(size * 8, max_characters)
                (ids[index],) = self._encode([text], size)
        return ids

    def cut(self, ids: Sequence[int], length: int) -> Sequence[int]:
        """Returns at most that many tokens, from the side that the tokenizer keeps."""
        return ids[-length:] if self._cuts_left else ids[:length]

    def assemble(
        self,
        parts: Sequence[Sequence[int]],
        may_cut: bool = True,
        sources: Sequence[str] = (),
        length: int = 0,
        is_framed: bool = True,
    ) -> Text:
        """Joins one text or a pair with the special tokens, within the length.

        `sources` are the texts that the parts came from, to count them for an error.
        A `length` may be shorter than the model's.
        """
        template = self._templates[len(parts)]
        if not is_framed:
            template = [entry for entry in template if entry[2] is not None]
            if not any(parts):
                raise InvalidRequest("it is empty without its special tokens")
        specials = len(template) - len(parts)
        if 0 < length < len(template):
            raise InvalidRequest(
                f"`truncate_prompt_tokens`: expected over the {specials} special tokens"
            )
        room = min(length or self.max_length, self.max_length) - specials
        lengths = [len(part) for part in parts]
        if sum(lengths) > room:
            if not may_cut or room < len(parts):
                raise self._too_long(parts, sources, specials)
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

    def _too_long(
        self, parts: Sequence[Sequence[int]], sources: Sequence[str], specials: int
    ) -> TextTooLong:
        max_characters = max_characters_for(self.max_length)
        count = specials + sum(map(len, self._encode(sources, max_characters) or parts))
        is_partial = any(len(text) > max_characters for text in sources)
        amount = f"over {count}" if is_partial else str(count)
        return TextTooLong(
            f"it has {amount} tokens, and the model takes {self.max_length}. "
            f"{_HOW_TO_CUT}"
        )

    def offsets(self, lengths: Sequence[int]) -> list[int]:
        """Returns where `assemble` puts the first token of parts of these lengths."""
        position = 0
        offsets = []
        for _, _, part in self._templates[len(lengths)]:
            if part is None:
                position += 1
            else:
                offsets.append(position)
                position += lengths[part]
        return offsets

    def special_count(self, parts: int) -> int:
        return len(self._templates[parts]) - parts

    def without_specials(self, ids: Sequence[int]) -> Sequence[int]:
        """Strips the special tokens from a caller's ids.

        Those tokens are the only sign that the ids come from the model's tokenizer.
        """
        before, after = self._frame
        inner = ids[len(before) : len(ids) - len(after)]
        is_framed = (before or after) and list(ids) == [*before, *inner, *after]
        if not (is_framed and 0 <= min(ids) <= max(ids) < self._vocabulary.size):
            hint = f"Its own start with {before} and end with {after}. "
            raise InvalidRequest(
                "the token ids may be of another tokenizer than the model's. "
                f"{hint if before or after else ''}Send text instead: in LangChain, "
                "set check_embedding_ctx_length=False"
            )
        return inner

    def leading_tokens(self, prefix: str, is_framed: bool = True) -> int:
        """Returns how many of a text's first tokens are its prefix, or come before
        that.
        """
        before = self._frame[0] if is_framed else ()
        return len(before) + len(self.tokenise([prefix])[0])

    def collate(self, texts: Sequence[Text]) -> Tensors:
        """Returns the graph's inputs. Copies of the last text fill any fixed rows."""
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
        for spec in self._caches:
            # No earlier token is in it. Its first free axis is that of the rows.
            shape = [max(size, 0) for size in spec.shape or ()]
            tensors[spec.name] = np.zeros([len(texts), *shape[1:]], spec.dtype)
        return tensors

    def _encode(self, texts: Sequence[str], characters: int) -> list[list[int]]:
        return self._vocabulary.encode(
            [t[-characters:] if self._cuts_left else t[:characters] for t in texts]
        )


def other_inputs(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.name not in FIELDS]


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The longer text loses tokens first, and keeps the odd one."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    is_first_longer = lengths[0] > lengths[1]
    return [room - shorter, shorter] if is_first_longer else [shorter, room - shorter]
