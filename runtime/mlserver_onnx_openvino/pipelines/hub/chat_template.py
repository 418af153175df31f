"""A model's chat template, which turns messages into a prompt."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...core.errors import InvalidRequest, LoadError
from ...core.files import read_text, refuse_placeholder
from .folder import HubFile, find, parse

# These tags only mark the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class NoChatTemplate(LoadError):
    """The model was not made for chats."""


class _NamedTemplate(HubFile):
    name: str
    template: str


class _TemplateHolder(HubFile):
    chat_template: str | tuple[_NamedTemplate, ...] = ()


class ChatTemplate:
    """It is someone else's code, so it runs in Jinja's sandbox. Any thread may use it.

    The template gets the variables, functions and filters that transformers gives it.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        """Raises `LoadError` if there is none, or if it is broken."""
        self._special_tokens = _special_tokens(folders)
        path, source = _find_source(folders)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
        )
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise LoadError(f"the chat template in {path.name}: {error}") from None

    def render(self, messages: Sequence[Mapping[str, str]], longest: int) -> str:
        """The prompt. It is given up once it has more than `longest` characters."""
        pieces, size = [], 0
        try:
            for piece in self._template.generate(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            ):
                pieces.append(piece)
                if (size := size + len(piece)) > longest:
                    break
        except Exception as error:  # A template can raise anything.
            raise InvalidRequest(
                "the model's chat template failed on these messages",
                f"because of: {error!s:.500}",
            ) from None
        return "".join(pieces)


def _find_source(folders: Sequence[Path]) -> tuple[Path, str]:
    if path := find(folders, "chat_template.jinja"):
        try:
            refuse_placeholder(path)
            return path, read_text(path)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read {path.name}: {error}") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        if path := find(folders, name):
            given = parse(_TemplateHolder, path).chat_template
            if not isinstance(given, str):
                given = {t.name: t.template for t in given}.get("default", "")
            if given:
                return path, given
    raise NoChatTemplate(
        "it has no chat template, in chat_template.jinja or tokenizer_config.json"
    )


def _special_tokens(folders: Sequence[Path]) -> dict[str, str]:
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        given = parse(HubFile, find(folders, name)).model_extra or {}
        for key, value in given.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
