"""Divides a chat's answer, as it is made, into reasoning, content and tool calls."""

import enum
import secrets
from collections.abc import Collection

from ...core.strings import partial_start
from ..outputs import CompletionDelta, ToolCall
from .tool_formats import ToolFormat

THINK = "<think>"
END_THINK = "</think>"


class Thinking(enum.Enum):
    """Where a prompt leaves a model, with regard to its reasoning."""

    NEVER = enum.auto()
    MAY_START = enum.auto()
    HAS_STARTED = enum.auto()


class OutputParser:
    """Follows one sequence. Text that may be the start of a mark is held back."""

    def __init__(
        self,
        thinking: Thinking,
        form: ToolFormat | None = None,
        tools: Collection[str] = (),
        parallel_calls: bool = True,
    ) -> None:
        self._thinking = thinking
        self._form = form
        self._tools = tools
        self._parallel_calls = parallel_calls
        self.call_count = 0
        self._held = ""
        self._closing = ""
        # White space after a mark belongs to the mark.
        self._skips_space = thinking == Thinking.HAS_STARTED

    @property
    def is_done(self) -> bool:
        """Whether the answer has made all the calls that it may."""
        return self.call_count > 0 and not self._parallel_calls

    @property
    def is_reasoning(self) -> bool:
        return self._thinking == Thinking.HAS_STARTED

    def feed(self, text: str, is_last: bool, found: CompletionDelta) -> str:
        """Returns the content that is now certain, and notes all else in `found`."""
        self._held += text
        if not self._read_reasoning(is_last, found):
            return ""
        content = ""
        while self._skip() and (form := self._form) and not self.is_done:
            before, opening = self._split_at_opening(form, is_last)
            calls = form.read(opening[len(form.opening) :], self._tools)
            if calls is None:
                self._held = "" if is_last else opening
                return content + before + opening * is_last
            content = content + before
            self._held = calls[1]
            self._closing = form.closing
            self._skips_space = True
            for name, arguments in calls[0] if self._parallel_calls else calls[0][:1]:
                # Mistral's templates take only ids of nine letters and digits.
                identifier = secrets.token_hex(5)[:9]
                found.calls.append(
                    ToolCall(self.call_count, identifier, name, arguments)
                )
                self.call_count += 1
        if self._form is None:
            content = content + self._held
            self._held = ""
        return content

    def _read_reasoning(self, is_last: bool, found: CompletionDelta) -> bool:
        """Whether the answer proper has begun."""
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
            found.reasoning += (reasoning := reasoning.rstrip())
            self._held = rest if mark else self._held[len(reasoning) :]
            if mark:
                self._thinking = Thinking.NEVER
                self._skips_space = True
        return self._thinking == Thinking.NEVER

    def _skip(self) -> bool:
        """Drops a closing mark and white space. False until other text has come."""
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

    def _split_at_opening(self, form: ToolFormat, is_last: bool) -> tuple[str, str]:
        """The content before a call, and what is or may become that call."""
        held = self._held
        if not form.opening:
            if not "{".startswith(held.lstrip()[:1]):
                self._form = None
                return held, ""
            return "", held
        at = held.find(form.opening)
        if at < 0:
            at = len(held) if is_last else partial_start(held, form.opening)
        return held[:at], held[at:]
