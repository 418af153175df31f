"""A model's chat template, which turns messages into a prompt."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...config.files import read_text, refuse_placeholder
from ...config.hub.folder import HubFile, find, parse
from ...config.hub.special_tokens import read_declared_tokens
from ...core.errors import InvalidRequest, LoadError
from ...core.tensors import listed
from .tools.adapter import ToolAdapter

# These tags only mark the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


_OURS = ("messages", "add_generation_prompt", "tools", "documents")
# This is appended to the last message, to find where that message ends in the prompt.
_END_MARK = "END_OF_THE_LAST_MESSAGE "


class NoChatTemplate(LoadError):
    """The model was not made for chats."""


class _NamedTemplate(HubFile):
    name: str
    template: str


class _TemplateHolder(HubFile):
    chat_template: str | tuple[_NamedTemplate, ...] = ()


class ChatTemplate:
    """A chat template in Jinja's sandbox, as it is someone else's code.

    The template gets the variables, functions and filters that transformers gives it.
    Any thread may use it.
    """

    # Once this is set, it prepares the messages and tools of each run.
    adapter: ToolAdapter | None = None

    def __init__(
        self, folders: Sequence[Path], name: str = "default", source: str | None = None
    ) -> None:
        """Raises `LoadError` if there is none of that name, or if it is broken.

        A `source` takes the place of the template in the folders.
        """
        self._special_tokens = read_declared_tokens(folders).texts
        origin = "the settings"
        if source is None:
            path, source = _find_source(folders, name)
            origin = path.name
        self.source = source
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
            raise LoadError(f"the chat template in {origin}: {error}") from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_characters: int,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        starts_answer: bool = True,
    ) -> str:
        """Returns the prompt. Rendering stops once it is longer than `max_characters`.

        If the last message is the assistant's, the prompt ends within that message.
        """
        variables = variables or {}
        if taken := sorted(variables.keys() & {*_OURS, *self._special_tokens}):
            raise InvalidRequest(f"'chat_template_kwargs' may not set {listed(taken)}")
        *earlier, last = messages
        if last["role"] != "assistant" or "tool_calls" in last or not starts_answer:
            return self.fill(messages, max_characters, starts_answer, variables, tools)
        marked = {**last, "content": last["content"] + _END_MARK}
        text = self.fill([*earlier, marked], max_characters, False, variables, tools)
        start, mark, rest = text.rpartition(_END_MARK.strip())
        if len(text) > max_characters and not mark:
            return text
        if not mark:
            raise InvalidRequest(
                "the assistant's last message cannot be continued, as the model's chat "
                "template leaves it out"
            )
        # If the template trimmed the space after the mark, it would have trimmed the
        # message too.
        return start if rest.startswith(" ") else start.rstrip()

    def fill(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_characters: int,
        starts_answer: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Any] | None = None,
    ) -> str:
        if self.adapter:
            messages, tools = self.adapter(messages, tools)
        pieces = []
        size = 0
        reserved = dict(zip(_OURS, (messages, starts_answer, tools, None), strict=True))
        try:
            for piece in self._template.generate(
                {**variables, **self._special_tokens, **reserved}
            ):
                pieces.append(piece)
                size += len(piece)
                if size > max_characters:
                    break
        except Exception as error:  # A template can raise anything.
            raise InvalidRequest(
                "the model's chat template failed on these messages",
                f"because of: {error!s:.500}",
            ) from None
        return "".join(pieces)


def _find_source(folders: Sequence[Path], template_name: str) -> tuple[Path, str]:
    named_file = f"additional_chat_templates/{template_name}.jinja"
    if path := find(
        folders, "chat_template.jinja" if template_name == "default" else named_file
    ):
        try:
            refuse_placeholder(path)
            return path, read_text(path)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read {path.name}: {error}") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        if path := find(folders, name):
            templates = parse(_TemplateHolder, path).chat_template
            if isinstance(templates, str):
                templates = (_NamedTemplate(name="default", template=templates),)
            if source := {t.name: t.template for t in templates}.get(template_name):
                return path, source
    raise NoChatTemplate(
        "it has no chat template, in chat_template.jinja or tokenizer_config.json"
    )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
