"""Arranges a chat's messages so that its template leaves none of them out.

Many templates keep only one system message, or drop the text that comes with a tool
call. So the template is first tried on the same chat with a mark for each part.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.errors import InvalidRequest
from .template import ChatTemplate

Message = dict[str, Any]
_MAX_TRIAL_CHARACTERS = 1 << 23
_MARK = re.compile(r"part\d+of", re.IGNORECASE)


def arrange(
    template: ChatTemplate,
    messages: list[Message],
    variables: Mapping[str, Any],
    tools: Sequence[Any] | None,
) -> list[Message]:
    """The first arrangement that the template keeps whole, or an `InvalidRequest`."""
    errors = []
    for arrangement in _arrangements(messages):
        try:
            _check_nothing_dropped(template, arrangement, variables, tools)
        except InvalidRequest as error:
            errors.append(error.rebuilt(error.message))
        else:
            return arrangement
    raise errors[-1]


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields each distinct arrangement, from the smallest change to the largest."""
    merged = _with_one_system_message(messages)
    tried = []
    for whole in (messages, merged, _with_system_in_user_message(merged)):
        for arrangement in (whole, _with_calls_apart(whole)):
            if arrangement not in tried:
                tried.append(arrangement)
                yield arrangement


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    if not system:
        return messages
    content = "\n\n".join(message["content"] for message in system)
    others = [message for message in messages if message["role"] != "system"]
    return [system[0] | {"content": content}, *others]


def _with_system_in_user_message(messages: list[Message]) -> list[Message]:
    """Moves the system message into the first user message, as Gemma does."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *others = messages
    return [user | {"content": f"{system['content']}\n\n{user['content']}"}, *others]


def _with_calls_apart(messages: list[Message]) -> list[Message]:
    """Splits each answer that has both text and tool calls into two answers."""
    result = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            text = {key: value for key, value in message.items() if key != "tool_calls"}
            calls = {"content": "", "tool_calls": message["tool_calls"]}
            result += [text, {"role": message["role"], **calls}]
        else:
            result.append(message)
    return result


def _check_nothing_dropped(
    template: ChatTemplate,
    messages: list[Message],
    variables: Mapping[str, Any],
    tools: Sequence[Any] | None,
) -> None:
    # What each mark stands for.
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        text = f"part{len(parts)}of"
        parts[text] = part
        return text

    trial = []
    for message in messages:
        marked = dict(message)
        if message["content"].strip():
            marked["content"] = mark(f"a message of the role {message['role']!r}")
        if "tool_calls" in message:
            marked["tool_calls"] = [
                call
                | {
                    "function": call["function"]
                    | {"arguments": {"x": mark("a tool call")}}
                }
                for call in message["tool_calls"]
            ]
        trial.append(marked)
    prompt = template.fill(trial, _MAX_TRIAL_CHARACTERS, False, variables, tools)
    kept = {text.lower() for text in _MARK.findall(prompt)}
    for text, part in parts.items():
        if text not in kept:
            raise InvalidRequest(
                f"the model's chat template would leave out {part}: put its text in "
                "another message"
            )
