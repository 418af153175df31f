"""From a chat's messages to token ids. Only the template can write a special token."""

import contextlib
import functools
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ...config.hub.tokenizer import FastVocabulary
from ...core.errors import InvalidRequest, TextTooLong
from ...core.long_texts import max_characters_for, too_many_characters
from .arrangement import arrange
from .output_parser import END_THINK, THINK
from .requests import ChatRequest
from .template import ChatTemplate
from .tool_probing import as_template_tool, find_adapter

_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")
_MASKS = "~^`;"
_SAMPLE_CHARACTERS = 1 << 16


class ChatEncoder:
    """Renders and tokenises a chat. Any thread may use it.

    The template runs twice: on the messages as they are, and on a copy in which each
    character that could start a special token is masked. The first run gives the
    prompt's text. The special tokens in the second are the template's own.
    """

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: FastVocabulary,
        end_tokens: Collection[int] = (),
    ) -> None:
        self._template = template
        self._vocabulary = vocabulary
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        # Why the model cannot use tools, if `tools` is None.
        self.tool_problem = ""
        tool_turns = ""
        try:
            template.adapter, tool_turns = find_adapter(
                template,
                {token.content for token in added.values()},
                [added[number].content for number in end_tokens if number in added],
            )
        except InvalidRequest as error:
            self.tool_problem = error.as_text()
        self.tools = template.adapter
        self.may_think = END_THINK in template.source or (
            vocabulary.tokenizer.token_to_id(END_THINK) is not None
        )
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
        # A template may look for its own tags in a message, such as </think>.
        tags = set(_TAG.findall(template.source)) - self._ids.keys()
        signs = {c for c in starts if not (c.isalnum() or c.isspace())}
        words = [text for text in self._ids if text[0] not in signs]
        self._risky = re.compile(
            f"(?!{_any_of(tags)})(?={_any_of([*signs, *words])}).", re.DOTALL
        )
        # Unlike other characters, these keep their length through Jinja's filters.
        unused = [c for c in _MASKS if all(c not in text for text in self._ids)]
        self._mask_character = (unused or _MASKS)[0]
        self._alias_prefix = secrets.token_hex(8)

    def encode(
        self, chat: ChatRequest, max_length: int, starts_answer: bool = True
    ) -> list[int]:
        max_characters = max_characters_for(max_length)
        tools = [as_template_tool(tool) for tool in chat.tools]
        calls = [message.get("tool_calls") for message in chat.messages]
        size = sum(len(repr(each)) for each in (tools, chat.variables, *calls) if each)
        if size > max_characters:
            raise TextTooLong(
                f"the tools, calls and chat_template_kwargs have over {max_characters} "
                "characters"
            )
        messages = []
        for message in chat.messages:
            # What lies past the limit is never read.
            room = max(max_characters + 1 - size, 0)
            texts = {k: v for k, v in message.items() if type(v) is str and k != "role"}
            messages.append(message | {k: v[:room] for k, v in texts.items()})
            size += sum(map(len, texts.values()))
        messages = arrange(self._template, messages, chat.variables, tools or None)
        text = self._template.render(
            messages, max_characters, chat.variables, tools or None, starts_answer
        )
        (ids,) = self._vocabulary.encode([text[:max_characters]])
        if max(len(text), size) > max_characters:
            raise too_many_characters("the prompt", len(ids), max_length)
        masked = self._template.render(
            [self._mask(message) | {"role": message["role"]} for message in messages],
            max_characters,
            self._mask(chat.variables),
            self._mask(tools) or None,
            starts_answer,
        )
        template_ids = [self._ids[token] for token in self._special.findall(masked)]
        if template_ids == [number for number in ids if number in self._tokens]:
            return ids
        return self._encode_strictly(text, masked)

    def _encode_strictly(self, text: str, masked: str) -> list[int]:
        """Tokenises the text so that only the special tokens in `masked` count as
        special.
        """
        parts = []
        end = 0
        for match in self._special.finditer(masked):
            if len(text) != len(masked) or not text.startswith(match[0], match.start()):
                raise InvalidRequest(
                    "the chat holds one of the model's special tokens, and its chat "
                    "template does not keep that as plain text: remove it"
                )
            parts += [text[end : match.start()], self._alias(self._ids[match[0]])]
            end = match.end()
        strict, originals = self._strict
        (ids,) = strict.encode(["".join([*parts, text[end:]])])
        return [originals.get(number, number) for number in ids]

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._risky.sub(self._mask_character, value)
        if isinstance(value, dict):
            # Two keys that differ only in masked characters become one, which can only
            # cause the refusal above.
            return {self._mask(key): self._mask(inner) for key, inner in value.items()}
        return list(map(self._mask, value)) if isinstance(value, list) else value

    def _alias(self, number: int) -> str:
        return f"<{self._alias_prefix}{number}>"

    @functools.cached_property
    def _strict(self) -> tuple[FastVocabulary, dict[int, int]]:
        """A copy of the tokenizer that reads special tokens as text, and an alias for
        each.

        It is as large as the original, so it is made for the first chat that needs it.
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
    """Returns a pattern that matches the longest of the texts, or nothing if there is
    none.
    """
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
