"""From a chat's messages to token ids. Only the template can write a special token."""

import contextlib
import functools
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ..config.hub.tokenizer import FastVocabulary
from ..core.errors import InvalidRequest, TextTooLong
from ..core.long_texts import most_characters, too_many_characters
from ..core.requests import ChatRequest
from .chat_template import ChatTemplate
from .output_parser import END_THINK, THINK
from .tool_templates import as_template_tool, find_tool_format

_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")
_SAMPLE_CHARACTERS = 1 << 16


class ChatEncoder:
    """Any thread may use it.

    While the template runs, each character of a message that could start a special
    token is hidden as a lone surrogate, which no request can hold. So the special
    tokens that are in the prompt then are the template's own.
    """

    def __init__(self, template: ChatTemplate, vocabulary: FastVocabulary) -> None:
        self._template, self._vocabulary = template, vocabulary
        # The way that it writes tool calls, or why it cannot be given tools.
        self.tool_format, tool_turns = find_tool_format(template)
        self.may_think = END_THINK in template.source or (
            vocabulary.tokenizer.token_to_id(END_THINK) is not None
        )
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        turns = _sample_turns(template) + tool_turns.replace(THINK, "").replace(
            END_THINK, ""
        )
        # Some models mark their turns with tokens that are not flagged as special.
        self._tokens = {
            number: token
            for number, token in added.items()
            if token.content.strip() and (token.special or token.content in turns)
        }
        self._ids = {token.content: number for number, token in self._tokens.items()}
        self._special = re.compile(_any_of(self._ids))
        starts = sorted({text[0] for text in self._ids})
        self._hidden = {c: chr(0xD800 + n) for n, c in enumerate(starts)}
        self._shown = {ord(hidden): c for c, hidden in self._hidden.items()}
        # A template may look for its own tags in a message, such as </think>.
        tags = set(_TAG.findall(template.source)) - self._ids.keys()
        signs = {c for c in starts if not (c.isalnum() or c.isspace())}
        words = [text for text in self._ids if text[0] not in signs]
        self._risky = re.compile(
            f"(?!{_any_of(tags)})(?={_any_of([*signs, *words])}).", re.DOTALL
        )
        self._alias_prefix = secrets.token_hex(8)

    def encode(
        self, chat: ChatRequest, max_length: int, starts_answer: bool = True
    ) -> list[int]:
        longest = most_characters(max_length)
        tools = [as_template_tool(tool) for tool in chat.tools]
        others = [tools, *(message.get("tool_calls") for message in chat.messages)]
        if (size := sum(len(repr(each)) for each in others if each)) > longest:
            raise TextTooLong(f"the tools and calls have over {longest} characters")
        messages = []
        for message in chat.messages:
            # The role is one of ours. What lies past the limit is never read.
            room = max(longest + 1 - size, 0)
            own = {k: v[:room] if type(v) is str else v for k, v in message.items()}
            messages.append(self._hide(own) | {"role": message["role"]})
            size += len(message["content"]) + len(message.get("reasoning_content", ""))
        variables, shown = self._hide(chat.variables), self._hide(tools) or None
        hidden = self._template.render(
            messages, longest, variables, shown, starts_answer
        )
        (ids,) = self._vocabulary.encode([hidden[:longest].translate(self._shown)])
        if max(len(hidden), size) > longest:
            raise too_many_characters("the prompt", len(ids), max_length)
        own_ids = [self._ids[text] for text in self._special.findall(hidden)]
        if own_ids == [number for number in ids if number in self._tokens]:
            return ids
        aliased = self._special.sub(lambda m: self._alias(self._ids[m[0]]), hidden)
        strict, originals = self._strict
        (ids,) = strict.encode([aliased.translate(self._shown)])
        return [originals.get(number, number) for number in ids]

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._risky.sub(lambda found: self._hidden[found[0]], value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(inner) for key, inner in value.items()}
        return list(map(self._hide, value)) if isinstance(value, list) else value

    def _alias(self, number: int) -> str:
        return f"<{self._alias_prefix}{number}>"

    @functools.cached_property
    def _strict(self) -> tuple[FastVocabulary, dict[int, int]]:
        """A copy that reads special tokens as text, and has an alias for each.

        It is as large as the original, so it waits for the first chat that needs it.
        """
        copy: Any = Tokenizer.from_str(self._vocabulary.tokenizer.to_str())
        copy.add_special_tokens(list(self._ids))
        copy.encode_special_tokens = True
        copy.add_tokens(
            [
                AddedToken(
                    self._alias(number),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for number, token in self._tokens.items()
            ]
        )
        originals = {copy.token_to_id(self._alias(n)): n for n in self._tokens}
        return FastVocabulary(copy), originals


def _sample_turns(template: ChatTemplate) -> str:
    """What the template writes around the messages of a short chat."""
    roles = ["system", "user", "assistant", "user"]
    for chosen in (roles, roles[1:]):
        with contextlib.suppress(InvalidRequest):
            messages = [{"role": role, "content": "a"} for role in chosen]
            return template.fill(messages, _SAMPLE_CHARACTERS, False, {})
    return template.source


def _any_of(texts: Collection[str]) -> str:
    """A pattern that prefers the longest. Without any text, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
