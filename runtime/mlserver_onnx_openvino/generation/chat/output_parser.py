"""Splits a chat's answer into reasoning, content and tool calls as it grows."""

import enum
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..outputs import CompletionDelta, ToolCall
from .reader import Reader, Reading
from .tools.calls import CallReader
from .tools.formats import ToolFormat, trigger_of
from .tools.values import Malformed

THINK = "<think>"
END_THINK = "</think>"


class Thinking(enum.Enum):
    """Whether the model is reasoning, or may start to, at the end of its prompt."""

    NEVER = enum.auto()
    MAY_START = enum.auto()
    HAS_STARTED = enum.auto()


@dataclass(frozen=True)
class CallRules:
    """The calls that an answer may have."""

    tool_format: ToolFormat
    # The schema of each tool's arguments, by the tool's name.
    tools: Mapping[str, dict[str, Any]]
    parallel_calls: bool = True
    # Each call is passed on in pieces, as it is written. If it then turns out to be
    # malformed, it can no longer become text.
    is_streamed: bool = False


class _Calls:
    """Collects the pieces of calls that the caller has yet to get."""

    def __init__(self, is_streamed: bool) -> None:
        self._is_streamed = is_streamed
        self._ready: list[ToolCall] = []
        self._open: ToolCall | None = None
        self._arguments: list[str] = []
        self._begun = 0
        self.count = 0

    def begin(self, name: str) -> None:
        # Mistral's templates take only ids of nine letters and digits.
        identifier = secrets.token_hex(5)[:9]
        self._open = ToolCall(self._begun, identifier, name, "", is_complete=False)

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)

    def end(self) -> None:
        self._pass_on(is_complete=True)
        self._open = None
        self._begun += 1
        self.count += 1

    def break_off(self) -> bool:
        """Ends a malformed call, and returns whether the caller gets a part of it."""
        is_sent = self._is_streamed and self._open is not None
        if is_sent:
            self._pass_on(is_complete=False)
            self._begun += 1
        self._open = None
        self._arguments = []
        return is_sent

    def take(self) -> list[ToolCall]:
        if self._is_streamed and self._open and any(self._arguments):
            self._pass_on(is_complete=False)
        ready = self._ready
        self._ready = []
        return ready

    def _pass_on(self, is_complete: bool) -> None:
        assert self._open
        arguments = "".join(self._arguments)
        self._arguments = []
        self._ready.append(
            self._open._replace(arguments=arguments, is_complete=is_complete)
        )


class OutputParser:
    """Follows one sequence. It holds back text that may be the start of a mark."""

    def __init__(self, thinking: Thinking, rules: CallRules | None = None) -> None:
        self.is_reasoning = thinking == Thinking.HAS_STARTED
        self._rules = rules
        self._reader = Reader()
        self._calls = _Calls(bool(rules and rules.is_streamed))
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._reading = self._read(thinking)

    @property
    def call_count(self) -> int:
        return self._calls.count

    @property
    def is_done(self) -> bool:
        """Whether the answer has made all the calls that it may."""
        return bool(self._rules and self.call_count and not self._rules.parallel_calls)

    def feed(self, text: str, is_last: bool, delta: CompletionDelta) -> str:
        """Returns the content that is now certain, and adds reasoning and calls to
        `delta`.
        """
        self._reader.text += text
        self._reader.has_ended = is_last
        next(self._reading, None)
        delta.reasoning += "".join(self._reasoning)
        delta.add_calls(self._calls.take())
        content = "".join(self._content)
        self._reasoning.clear()
        self._content.clear()
        return content

    def _read(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        if thinking == Thinking.MAY_START:
            yield from reader.skip_space()
            self.is_reasoning = yield from reader.take(THINK)
            if not self.is_reasoning:
                reader.at = 0
        if self.is_reasoning:
            yield from reader.skip_space()
            write = self._reasoning.append
            if not (yield from reader.copy_until(END_THINK, write, str.rstrip)):
                return
            self.is_reasoning = False
            yield from reader.skip_space()
        if self._rules:
            yield from self._read_with_calls(self._rules)
        if not self.is_done:
            yield from reader.copy_rest(self._content.append)

    def _read_with_calls(self, rules: CallRules) -> Reading[None]:
        reader = self._reader
        trigger = trigger_of(rules.tool_format.opening)
        if not trigger:
            yield from self._read_calls(rules)
            return
        write = self._content.append
        while not self.is_done and (yield from reader.copy_until(trigger, write)):
            reader.at -= len(trigger)
            if not (yield from self._read_calls(rules)):
                write(trigger)
                reader.at += len(trigger)

    def _read_calls(self, rules: CallRules) -> Reading[bool]:
        """Reads the calls after one opening, and returns whether there are any."""
        calls = CallReader(self._reader, rules.tool_format, rules.tools, self._calls)
        if not (yield from self._try(calls.first_call())):
            return False
        while not self.is_done:
            if not (yield from self._try(calls.next_call())):
                yield from calls.closing()
                break
        return True

    def _try(self, call: Reading[None]) -> Reading[bool]:
        """Returns False, with the reader back where it was, if no call comes."""
        start = self._reader.at
        try:
            yield from call
        except Malformed:
            if not self._calls.break_off():
                self._reader.at = start
                return False
        return True
