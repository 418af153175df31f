"""Splits a chat's answer into reasoning, content and tool calls as it grows."""

import enum
import secrets
from collections.abc import Collection

from ...core.strings import partial_start
from ..outputs import CompletionDelta, ToolCall
from .tool_formats import ToolFormat

THINK = "<think>"
END_THINK = "</think>"


class Thinking(enum.Enum):
    """Whether the model is reasoning, or may start to, at the end of its prompt."""

    NEVER = enum.auto()
    MAY_START = enum.auto()
    HAS_STARTED = enum.auto()


class OutputParser:
    """Follows one sequence. It holds back text that may be the start of a marker."""

    def __init__(
        self,
        thinking: Thinking,
        tool_format: ToolFormat | None = None,
        tools: Collection[str] = (),
        parallel_calls: bool = True,
    ) -> None:
        self._thinking = thinking
        self._tool_format = tool_format
        self._tools = tools
        self._parallel_calls = parallel_calls
        self.call_count = 0
        self._held = ""
        self._closing = ""
        # White space after a marker belongs to the marker.
        self._skips_space = thinking == Thinking.HAS_STARTED

    @property
    def is_done(self) -> bool:
        """Whether the answer has made all the calls that it may."""
        return self.call_count > 0 and not self._parallel_calls

    @property
    def is_reasoning(self) -> bool:
        return self._thinking == Thinking.HAS_STARTED

    def feed(self, text: str, is_last: bool, delta: CompletionDelta) -> str:
        """Returns the content that is now certain, and adds reasoning and calls to
        `delta`.
        """
        self._held += text
        if not self._read_reasoning(is_last, delta):
            return ""
        content = ""
        while self._skip() and (tool_format := self._tool_format) and not self.is_done:
            before, opening = self._split_at_opening(tool_format, is_last)
            calls = tool_format.read(opening[len(tool_format.opening) :], self._tools)
            if calls is None:
                if is_last:
                    self._held = ""
                    return content + before + opening
                self._held = opening
                return content + before
            new_calls, self._held = calls
            content += before
            self._closing = tool_format.closing
            self._skips_space = True
            if not self._parallel_calls:
                new_calls = new_calls[:1]
            for name, arguments in new_calls:
                # Mistral's templates take only ids of nine letters and digits.
                identifier = secrets.token_hex(5)[:9]
                delta.calls.append(
                    ToolCall(self.call_count, identifier, name, arguments)
                )
                self.call_count += 1
        if self._tool_format is None:
            content = content + self._held
            self._held = ""
        return content

    def _read_reasoning(self, is_last: bool, delta: CompletionDelta) -> bool:
        """Consumes any reasoning, and returns whether the answer itself has begun."""
        if self._thinking == Thinking.MAY_START:
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._held = start.removeprefix(THINK)
                self._skips_space = True
                self._thinking = Thinking.HAS_STARTED
            elif is_last or not THINK.startswith(start):
                self._thinking = Thinking.NEVER
        if self._thinking == Thinking.HAS_STARTED and self._skip():
            reasoning, mark, rest = self._held.partition(END_THINK)
            if not (mark or is_last):
                reasoning = reasoning[: partial_start(reasoning, END_THINK)]
            reasoning = reasoning.rstrip()
            delta.reasoning += reasoning
            self._held = rest if mark else self._held[len(reasoning) :]
            if mark:
                self._thinking = Thinking.NEVER
                self._skips_space = True
        return self._thinking == Thinking.NEVER

    def _skip(self) -> bool:
        """Drops a closing marker and white space.

        Returns False until other text has come.
        """
        if self._closing:
            start = self._held.lstrip()
            if len(start) < len(self._closing) and self._closing.startswith(start):
                return False
            self._held = start.removeprefix(self._closing)
            self._closing = ""
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held
        return not self._skips_space

    def _split_at_opening(
        self, tool_format: ToolFormat, is_last: bool
    ) -> tuple[str, str]:
        """The content before a call, and what is or may become that call."""
        held = self._held
        if not tool_format.opening:
            if not "{".startswith(held.lstrip()[:1]):
                self._tool_format = None
                return held, ""
            return "", held
        start = held.find(tool_format.opening)
        if start < 0:
            start = len(held) if is_last else partial_start(held, tool_format.opening)
        return held[:start], held[start:]
