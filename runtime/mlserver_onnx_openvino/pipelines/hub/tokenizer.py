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


@dataclass(frozen=True)
class TokenizerSetup:
    # It neither pads nor truncates.
    tokenizer: Any
    max_length: int
    cuts_left: bool
    pad_id: int
    # A special token must come before each text, and after it.
    needs_specials: tuple[bool, bool]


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
    setup = TokenizerSetup(
        tokenizer,
        length,
        (given.truncation_side or stored.get("direction")) == "left",
        _pad_id(tokenizer, given, config),
        (given.add_bos_token, given.add_eos_token),
    )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return setup


def _apply(given: _TokenizerConfig, tokenizer: Any) -> None:
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        for key, attribute in _BERT_KEYS.items():
            if (value := getattr(given, key)) is not None:
                setattr(tokenizer.normalizer, attribute, value)
    is_byte_level = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
    if is_byte_level and given.add_prefix_space is not None:
        tokenizer.pre_tokenizer.add_prefix_space = given.add_prefix_space
    tokenizer.encode_special_tokens = given.split_special_tokens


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
