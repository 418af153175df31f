"""The tokenizer as transformers would set it up, and where it would cut texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from ...core.errors import LoadError
from ...core.files import read_text, refuse_placeholder
from .config import Config
from .folder import HubFile, find, parse
from .sentence import read_encoder

_DEFAULT_LENGTH = 512
# transformers writes a huge number for a tokenizer without a limit.
_NO_LIMIT = 10**9
# The attributes of BERT's normaliser that tokenizer_config.json has the last word on.
_BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}

# For each position around the texts of a pair: its id, its type, and None. For each
# text: any id, its type, and its number.
_Template = list[tuple[int, int, int | None]]


class _TokenizerConfig(HubFile):
    model_max_length: float = _NO_LIMIT
    truncation_side: Literal["left", "right"] | None = None
    pad_token: str | dict[str, Any] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool = False
    add_eos_token: bool = False
    split_special_tokens: bool = False
    clean_up_tokenization_spaces: bool = False


@dataclass(frozen=True)
class TokenizerSetup:
    # It neither pads nor truncates.
    tokenizer: Any
    max_length: int
    cuts_left: bool
    pad_id: int
    # Where the special tokens go, for one text and for a pair.
    templates: dict[int, _Template]
    cleans_up_spaces: bool


def read_tokenizer(folders: Sequence[Path], config: Config) -> TokenizerSetup:
    if (path := find(folders, "tokenizer.json")) is None:
        raise LoadError(f"the pipeline needs tokenizer.json: put it in {folders[0]}")
    refuse_placeholder(path)
    try:
        tokenizer = Tokenizer.from_str(read_text(path))
    except Exception as error:  # The library raises nothing narrower.
        raise LoadError(f"{path} is not a valid tokenizer: {error}") from None
    given = parse(_TokenizerConfig, find(folders, "tokenizer_config.json"))
    encoder, stored = read_encoder(folders), tokenizer.truncation or {}
    _apply(given, tokenizer)
    if encoder.do_lower_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
    limits = [int(given.model_max_length), config.positions or _NO_LIMIT]
    # The length in tokenizer.json is only what it was last used with, so it comes last.
    length = encoder.max_seq_length or (
        min(limits)
        if 0 < min(limits) < _NO_LIMIT
        else stored.get("max_length", _DEFAULT_LENGTH)
    )
    cuts_left = (given.truncation_side or stored.get("direction")) == "left"
    pad_id = _pad_id(tokenizer, given, config)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    templates, cleans = _templates(tokenizer, given), given.clean_up_tokenization_spaces
    return TokenizerSetup(tokenizer, length, cuts_left, pad_id, templates, cleans)


def _apply(given: _TokenizerConfig, tokenizer: Any) -> None:
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        for key, attribute in _BERT_KEYS.items():
            if (value := getattr(given, key)) is not None:
                setattr(tokenizer.normalizer, attribute, value)
    is_byte_level = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
    if is_byte_level and given.add_prefix_space is not None:
        tokenizer.pre_tokenizer.add_prefix_space = given.add_prefix_space
    tokenizer.encode_special_tokens = given.split_special_tokens


def _templates(tokenizer: Any, given: _TokenizerConfig) -> dict[int, _Template]:
    templates = {count: _template(tokenizer, count) for count in (1, 2)}
    (_, _, first), (_, _, last) = templates[1][0], templates[1][-1]
    if (given.add_bos_token and first == 0) or (given.add_eos_token and last == 0):
        raise LoadError(
            "tokenizer_config.json adds a special token that tokenizer.json lacks: "
            "load the tokenizer in transformers, and save it again"
        )
    return templates


def _template(tokenizer: Any, count: int) -> _Template:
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
    template: _Template = []
    entries = zip(sample.ids, sample.type_ids, sample.special_tokens_mask, strict=True)
    for token, kind, is_special in entries:
        if is_special:
            template.append((token, kind, None))
        else:
            if not seen % size:
                template.append((token, kind, seen // size))
            seen += 1
    return template


def _pad_id(tokenizer: Any, given: _TokenizerConfig, config: Config) -> int:
    """Some graphs look for this id, to count positions or to find the last token."""
    named = given.pad_token
    names = [
        named.get("content") if isinstance(named, dict) else named,
        "[PAD]",
        "<pad>",
    ]
    candidates = [
        config.pad_token_id,
        (tokenizer.padding or {}).get("pad_id"),
        *(tokenizer.token_to_id(name) for name in names if isinstance(name, str)),
    ]
    return next((found for found in candidates if found is not None and found >= 0), 0)
