"""Writes into a chat's messages whatever its template cannot do for tools."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .formats import ToolFormat

Message = Mapping[str, Any]
_INSTRUCTIONS = """\
You may use these tools, whose arguments are given as JSON schemas:
<tools>
{tools}
</tools>

To use a tool, reply with a call in exactly this form:
{example}

Use a tool only when the request needs it. Otherwise, and once you have the results \
that you need, reply in plain words."""
# Without this after its results, a small model repeats its call.
_REMINDER = "Now answer the question in plain words, if you can."
_EXAMPLE = ("tool_name", {"argument_name": "value"})
_ID_LENGTH = 9


@dataclass(frozen=True)
class ToolAdapter:
    """Stands before a template. Each flag is a job that it takes from that."""

    tool_format: ToolFormat
    describes_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    # Mistral's templates take only ids of nine letters and digits.
    shortens_ids: bool = False
    # Without a system message, the tools are described in the first of the user's.
    has_system_role: bool = True

    @property
    def description(self) -> str:
        """For the model's metadata."""
        return "general" if self.describes_tools and self.writes_calls else "own"

    def __call__(
        self, messages: Sequence[Message], tools: Sequence[Any] | None
    ) -> tuple[Sequence[Message], Sequence[Any] | None]:
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            messages = list(_with_named_results(messages))
            if self.tool_format.separator is None:
                messages = list(_with_one_call_a_turn(messages))
            if self.shortens_ids:
                messages = list(map(_with_short_ids, messages))
            if self.writes_calls:
                messages = list(map(self._with_written_calls, messages))
            if self.writes_results:
                messages = _with_written_results(messages)
        if tools and self.describes_tools:
            return self._with_description(messages, tools), None
        return messages, tools

    def _with_written_calls(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        calls = self.tool_format.write([(f["name"], f["arguments"]) for f in functions])
        content = "\n".join(filter(None, [message["content"], calls]))
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": content}

    def _with_description(
        self, messages: Sequence[Message], tools: Sequence[Any]
    ) -> list[Message]:
        text = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
            example=self.tool_format.write([_EXAMPLE]),
        )
        first, *others = messages
        role = "system" if self.has_system_role else "user"
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *others]
        text = f"You are a helpful assistant. {text}"
        if first["role"] == role:
            return [{**first, "content": f"{text}\n\n{first['content']}"}, *others]
        return [{"role": role, "content": text}, *messages]


def _with_named_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Some templates want a result's tool by name, where clients give only an id."""
    names: dict[str | None, str] = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call.get("id")] = call["function"]["name"]
        name = names.get(message.get("tool_call_id"))
        yield (
            {"name": name, **message} if message["role"] == "tool" and name else message
        )


def _with_one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Moves each call but a turn's first to just before its own result."""
    waiting: list[Message] = []

    def turn(call: Message) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    for message in messages:
        answered = message.get("tool_call_id")
        due = [c for c in waiting if answered in (None, c.get("id"))]
        waiting = [c for c in waiting if answered not in (None, c.get("id"))]
        yield from map(turn, due)
        if calls := message.get("tool_calls"):
            waiting = calls[1:]
            yield {**message, "tool_calls": calls[:1]}
        else:
            yield message
    yield from map(turn, waiting)


def _with_short_ids(message: Message) -> Message:
    changed = dict(message)
    if "tool_call_id" in message:
        changed["tool_call_id"] = _short_id(message["tool_call_id"])
    if "tool_calls" in message:
        changed["tool_calls"] = [
            call | {"id": _short_id(call["id"])} for call in message["tool_calls"]
        ]
    return changed


def _short_id(identifier: str) -> str:
    if len(identifier) == _ID_LENGTH and identifier.isalnum():
        return identifier
    return hashlib.sha256(identifier.encode()).hexdigest()[:_ID_LENGTH]


def _with_written_results(messages: Sequence[Message]) -> list[Message]:
    """Results become the user's, in one turn, as many templates demand alternation."""
    written: list[Message] = []
    follows_results = False
    for are_results, group in itertools.groupby(
        messages, lambda m: m["role"] == "tool"
    ):
        turns = list(group)
        if are_results:
            texts = [
                f"<tool_response>\n{m['content']}\n</tool_response>" for m in turns
            ]
            turns = [{"role": "user", "content": "\n".join([*texts, _REMINDER])}]
        elif follows_results and turns[0]["role"] == "user":
            results = written.pop()["content"].removesuffix(_REMINDER)
            turns[0] = {**turns[0], "content": results + turns[0]["content"]}
        written += turns
        follows_results = are_results
    return written
