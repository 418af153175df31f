"""The special and added tokens that a folder declares outside tokenizer.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, RootModel, model_validator

from .folder import HubFile, find, parse

_LISTS = ("additional_special_tokens", "extra_special_tokens")


class Token(HubFile):
    """The arguments of the library's `AddedToken`. A file may give only the text."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"content": value} if isinstance(value, str) else value


class _TokenFile(HubFile):
    added_tokens_decoder: dict[NonNegativeInt, Token] | None = None
    named: dict[str, Token]
    additional_special_tokens: list[Token] = []  # noqa: RUF012 (pydantic copies it)
    extra_special_tokens: list[Token] = []  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _collect_named(cls, values: Any) -> Any:
        """Any key such as `image_token` names one, also among the extra tokens."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        named = {
            key: value
            for key, value in values.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        for key in _LISTS:
            if isinstance(values.get(key), dict):
                named |= values.pop(key)
        return values | {"named": named}


@dataclass(frozen=True)
class DeclaredTokens:
    # By their role, such as `eos_token`.
    named: dict[str, Token]
    # Special tokens without a role.
    extra: list[Token]
    by_id: dict[int, Token]

    @property
    def texts(self) -> dict[str, str]:
        return {role: token.content for role, token in self.named.items()}


def read_declared_tokens(folders: Sequence[Path]) -> DeclaredTokens:
    """As in transformers, `added_tokens_decoder` makes the two older files obsolete."""
    files = [parse(_TokenFile, find(folders, "tokenizer_config.json"))]
    if (by_id := files[0].added_tokens_decoder) is None:
        files.append(parse(_TokenFile, find(folders, "special_tokens_map.json")))
        added = parse(
            RootModel[dict[str, NonNegativeInt]], find(folders, "added_tokens.json")
        )
        by_id = {number: Token(content=text) for text, number in added.root.items()}
    return DeclaredTokens(
        {role: token for file in files for role, token in file.named.items()},
        [token for file in files for key in _LISTS for token in getattr(file, key)],
        by_id,
    )
