"""Builds one of Anthropic's messages, and the events that describe its growth."""

from collections.abc import Iterator
from typing import Any

import orjson

from ...core.messages import GenerationStats
from ...generation.outputs import CompletionDelta, ToolCall
from ..codec import server_sent_event
from ..json_body import dumps

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def whole_message(
    identifier: str, model: str, delta: CompletionDelta, stats: GenerationStats
) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if delta.reasoning:
        blocks.append(_thinking_block(delta.reasoning))
    if delta.text:
        blocks.append({"type": "text", "text": delta.text})
    for call in delta.calls:
        blocks.append(_call_block(call, orjson.Fragment(call.arguments)))
    return _message(identifier, model, stats) | {"content": blocks} | _ending(delta)


class EventWriter:
    """Turns each part of one stream into events."""

    def __init__(self, identifier: str) -> None:
        self._id = identifier
        self._index = -1
        # This is the type of the open block, or the id of its call.
        self._open: str | None = None

    def add(
        self, model: str, delta: CompletionDelta, stats: GenerationStats
    ) -> Iterator[bytes]:
        if stats.is_first:
            yield event("message_start", message=_message(self._id, model, stats))
        if delta.reasoning:
            yield from self._start("thinking", _thinking_block(""))
            yield self._delta(type="thinking_delta", thinking=delta.reasoning)
        # The rest of a call that has begun comes before any text.
        calls = list(delta.calls)
        if calls and calls[0].id == self._open:
            yield from self._call(calls.pop(0))
        if delta.text:
            yield from self._start("text", {"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=delta.text)
        for call in calls:
            yield from self._call(call)
        if stats.is_last:
            yield from self._stop()
            yield event("message_delta", delta=_ending(delta), usage=_usage(stats))
            yield event("message_stop")

    def _call(self, call: ToolCall) -> Iterator[bytes]:
        yield from self._start(call.id, _call_block(call, {}))
        yield self._delta(type="input_json_delta", partial_json=call.arguments)

    def _start(self, name: str, block: dict[str, Any]) -> Iterator[bytes]:
        if self._open != name:
            yield from self._stop()
            self._open = name
            self._index += 1
            yield event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **fields: str) -> bytes:
        return event("content_block_delta", index=self._index, delta=fields)

    def _stop(self) -> Iterator[bytes]:
        if self._open:
            yield event("content_block_stop", index=self._index)


def event(name: str, /, **fields: Any) -> bytes:
    return server_sent_event(dumps({"type": name, **fields}), name)


def _message(identifier: str, model: str, stats: GenerationStats) -> dict[str, Any]:
    return {
        "id": identifier,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(stats),
    }


def _thinking_block(text: str) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _call_block(call: ToolCall, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(delta: CompletionDelta) -> dict[str, str | None]:
    reason = _STOP_REASONS[delta.finish_reason or "stop"]
    if reason == "end_turn" and delta.stop_text:
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_text}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(stats: GenerationStats) -> dict[str, int]:
    """Unlike OpenAI's, this count of input tokens leaves out the cached ones."""
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.completion_tokens,
    }
