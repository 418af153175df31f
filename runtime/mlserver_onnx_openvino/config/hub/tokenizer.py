"""The tokenizer as transformers would set it up, and the longest text for it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import AliasChoices, Field
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from ...core.errors import LoadError, panics_as_errors
from ..files import read_text, refuse_placeholder
from .folder import HubFile, find, parse
from .marian import SOURCE_FILE, MarianVocabulary
from .model_config import Config
from .sentence import read_encoder
from .special_tokens import DeclaredTokens, Token, read_declared_tokens

# transformers writes a huge number for a tokenizer without a limit.
_NO_LIMIT = 10**9
# A byte-level vocabulary spells the bytes that are not printable from U+0100 on.
_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 256))
# The attributes of BERT's normaliser that tokenizer_config.json has the last word on.
_BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# In these classes, `add_bos_token` and `add_eos_token` beat tokenizer.json. The other
# classes ignore the two. All but GPTNeoX start a text with its token by default.
_STARTING_CLASSES = ("Llama", "CodeLlama", "Gemma", "Cohere")
_FLAGGED_CLASSES = (*_STARTING_CLASSES, "GPTNeoX")

# A special token's entry is its id, its type and None. A text's entry is any id, its
# type and the text's number in the pair.
Template = list[tuple[int, int, int | None]]


class _TokenizerConfig(HubFile):
    tokenizer_class: str = ""
    model_max_length: float = Field(
        _NO_LIMIT, validation_alias=AliasChoices("model_max_length", "max_len")
    )
    truncation_side: Literal["left", "right"] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    trim_offsets: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    split_special_tokens: bool = False
    separate_vocabs: bool = False
    clean_up_tokenization_spaces: bool = False
    cleans_up_bpe: bool = Field(
        False,
        alias="clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    )


class Vocabulary(Protocol):
    """Texts to token ids and back. Any thread may use it."""

    size: int
    # The text of each special token, by its id. `decode` leaves these out.
    special_tokens: dict[int, str]
    # False if `decode` puts a space between all tokens.
    continues_words: bool

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """It adds no special token, and neither pads nor cuts."""

    def decode(self, ids: Sequence[int], shows_special: bool = False) -> str: ...

    def piece(self, token: int) -> str:
        """Returns how the vocabulary spells a token, or "" for an unknown id."""

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes, which may be only part of a character."""


class FastVocabulary:
    """The `Vocabulary` of a tokenizer.json."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.size = int(tokenizer.get_vocab_size())
        added = tokenizer.get_added_tokens_decoder().items()
        self.special_tokens = {n: token.content for n, token in added if token.special}
        self.continues_words = tokenizer.decoder is not None
        self._added = {number for number, _ in added}
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # Unlike `encode`, this releases the GIL.
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int], shows_special: bool = False) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not shows_special))

    def piece(self, token: int) -> str:
        return self.tokenizer.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            return piece.translate(_BYTES).encode("latin-1", "replace")
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


@dataclass(frozen=True)
class TokenizerSetup:
    vocabulary: Vocabulary
    # The most tokens that the model takes, if its files say.
    max_length: int | None
    pad_id: int
    end_id: int | None
    # Where the special tokens go, for one text and for a pair.
    templates: dict[int, Template]
    cleans_up_spaces: bool
    cuts_left: bool = False
    # The length with which tokenizer.json was last used, which may be anything.
    saved_length: int | None = None

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens before a single text, and those after it."""
        template = self.templates[1]
        at = next(index for index, entry in enumerate(template) if entry[2] == 0)
        ids = [token for token, _, _ in template]
        return ids[:at], ids[at + 1 :]


def read_tokenizer(folders: Sequence[Path], config: Config) -> TokenizerSetup:
    settings = parse(_TokenizerConfig, find(folders, "tokenizer_config.json"))
    encoder = read_encoder(folders)
    declared = read_declared_tokens(folders)
    limits = [int(settings.model_max_length), config.positions or _NO_LIMIT]
    length = min((n for n in limits if 0 < n < _NO_LIMIT), default=None)
    length = encoder.max_seq_length or length
    if source := find(folders, SOURCE_FILE):
        return _marian(source, settings, declared, length)
    tokenizer = _read_file(folders)
    _apply(settings, tokenizer)
    _add_tokens(tokenizer, declared)
    if encoder.do_lower_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
    ids = {role: tokenizer.token_to_id(text) for role, text in declared.texts.items()}
    stored = tokenizer.truncation or {}
    pad_id = _pad_id(tokenizer, ids, config)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # The clean-up undoes WordPiece's spaces. In BPE, they are the text's own.
    cleans = settings.clean_up_tokenization_spaces and (
        not isinstance(tokenizer.model, models.BPE) or settings.cleans_up_bpe
    )
    return TokenizerSetup(
        FastVocabulary(tokenizer),
        length,
        pad_id,
        ids.get("eos_token"),
        _templates(tokenizer, settings, ids),
        cleans,
        (settings.truncation_side or stored.get("direction")) == "left",
        stored.get("max_length"),
    )


def _marian(
    source: Path,
    settings: _TokenizerConfig,
    declared: DeclaredTokens,
    length: int | None,
) -> TokenizerSetup:
    vocabulary = MarianVocabulary(source, declared.texts, settings.separate_vocabs)
    first = (0, 0, 0)
    second = (0, 0, 1)
    end = (vocabulary.end_id, 0, None)
    return TokenizerSetup(
        vocabulary,
        length,
        vocabulary.pad_id,
        vocabulary.end_id,
        {1: [first, end], 2: [first, second, end]},
        settings.clean_up_tokenization_spaces,
    )


def _read_file(folders: Sequence[Path]) -> Any:
    if (path := find(folders, "tokenizer.json")) is None:
        raise LoadError(f"the pipeline needs tokenizer.json: put it in {folders[0]}")
    try:
        refuse_placeholder(path)
        with panics_as_errors():
            return Tokenizer.from_str(read_text(path))
    except LoadError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise LoadError(f"{path} is not a valid tokenizer: {error}") from None


def _apply(settings: _TokenizerConfig, tokenizer: Any) -> None:
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        for key, attribute in _BERT_KEYS.items():
            if (value := getattr(settings, key)) is not None:
                setattr(tokenizer.normalizer, attribute, value)
    splitter = tokenizer.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        if settings.add_prefix_space is not None:
            splitter.add_prefix_space = settings.add_prefix_space
    elif isinstance(splitter, pre_tokenizers.Metaspace) and (
        settings.add_prefix_space is False
    ):
        splitter.prepend_scheme = "never"
    tokenizer.encode_special_tokens = settings.split_special_tokens
    if tokenizer.post_processor is not None:
        tokenizer.post_processor = _with_offset_options(
            settings, tokenizer.post_processor
        )


def _with_offset_options(settings: _TokenizerConfig, processor: Any) -> Any:
    """This step trims spaces from offsets, and must know of a space that was added."""
    changes = settings.model_dump(
        include={"add_prefix_space", "trim_offsets"}, exclude_none=True
    )
    state = json.loads(processor.__getstate__())
    for step in state.get("processors", [state]):
        if step["type"] in ("RobertaProcessing", "ByteLevel"):
            step.update(changes)
    processor.__setstate__(json.dumps(state).encode())
    return processor


def _add_tokens(tokenizer: Any, declared: DeclaredTokens) -> None:
    """The other files may have tokens that tokenizer.json lacks, or other flags."""
    specials = [*declared.named.values(), *declared.extra]
    special_texts = {token.content for token in specials}

    def added(token: Token) -> Any:
        is_special = token.special or token.content in special_texts
        flags = token.model_dump(include=set(Token.model_fields), exclude_none=True)
        return AddedToken(
            **{"normalized": not is_special, **flags, "special": is_special}
        )

    known = tokenizer.get_added_tokens_decoder()
    # The entries of added_tokens.json have no flags, so tokenizer.json's own stay.
    tokenizer.add_tokens(
        [
            added(token)
            for number, token in sorted(declared.by_id.items())
            if number not in known
            or (len(token.model_fields_set) > 1 and added(token) != known[number])
        ]
    )
    for number, token in declared.by_id.items():
        if (actual := tokenizer.token_to_id(token.content)) != number:
            raise LoadError(
                f"the added token {token.content!r} is declared as id {number}, but "
                f"tokenizer.json makes it {actual}: load the tokenizer in "
                "transformers, and save it again"
            )
    present = {t.content for t in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([added(t) for t in specials if t.content not in present])


def _templates(
    tokenizer: Any, settings: _TokenizerConfig, ids: dict[str, int | None]
) -> dict[int, Template]:
    templates = {count: _template(tokenizer, count) for count in (1, 2)}
    kind = settings.tokenizer_class
    single = templates[1]
    if kind and not kind.startswith(_FLAGGED_CLASSES):
        return templates
    present = single[0][2] is None, single[-1][2] is None
    by_default = tokenizer.post_processor is None and kind.startswith(_STARTING_CLASSES)
    requested = (
        present[0] or by_default
        if settings.add_bos_token is None
        else settings.add_bos_token,
        present[1] if settings.add_eos_token is None else settings.add_eos_token,
    )
    if requested == present:
        return templates

    def framed(number: int) -> Template:
        start, end = (
            [(token, number, None)] if is_wanted and token is not None else []
            for token, is_wanted in zip(
                (ids.get("bos_token"), ids.get("eos_token")), requested, strict=True
            )
        )
        return [*start, (0, number, number), *end]

    return {1: framed(0), 2: framed(0) + framed(1)}


def _template(tokenizer: Any, count: int) -> Template:
    """We add the special tokens, as the library takes gigabytes to cut a long pair."""
    words = (
        "a",
        *map(tokenizer.id_to_token, range(min(tokenizer.get_vocab_size(), 999))),
    )
    for word in filter(None, words):
        if size := len(tokenizer.encode(word, add_special_tokens=False)):
            break
    else:
        raise LoadError("tokenizer.json makes no token of any text")
    sample = tokenizer.encode(*[word] * count)
    seen = 0
    template: Template = []
    entries = zip(sample.ids, sample.type_ids, sample.special_tokens_mask, strict=True)
    for token, kind, is_special in entries:
        if is_special:
            template.append((token, kind, None))
        else:
            if not seen % size:
                template.append((token, kind, seen // size))
            seen += 1
    return template


def _pad_id(tokenizer: Any, ids: dict[str, int | None], config: Config) -> int:
    """Some graphs look for this id, to count positions or to find the last token."""
    candidates = [
        config.pad_token_id,
        (tokenizer.padding or {}).get("pad_id"),
        ids.get("pad_token"),
        *map(tokenizer.token_to_id, ("[PAD]", "<pad>")),
    ]
    return next((each for each in candidates if each is not None and each >= 0), 0)
