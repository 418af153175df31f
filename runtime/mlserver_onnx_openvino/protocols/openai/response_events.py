"""Builds a reply of OpenAI's Responses API, and the events that describe its growth."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from ...core.messages import GenerationStats
from ...generation.outputs import CompletionDelta, ToolCall
from ..codec import server_sent_event
from ..json_body import dumps
from .completions import logprob_entry

# For an item's type, this has the prefix of its id and the type of its only part.
_KINDS = {"reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text")}


class ResponseWriter:
    """`response` is the reply so far.

    Each event is encoded at once, as the reply changes later.
    """

    def __init__(
        self,
        identifier: str,
        model: str,
        settings: dict[str, Any],
        namespaces: dict[str, str],
    ) -> None:
        """`namespaces` has that of each function that is in one, by its full name."""
        self._namespaces = namespaces
        self._id = identifier
        self._numbers = itertools.count()
        self._items: list[dict[str, Any]] = []
        self._logprobs: list[dict[str, Any]] = []
        self._open: dict[str, Any] | None = None
        self.response = settings | {
            "id": identifier,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def add(self, delta: CompletionDelta, stats: GenerationStats) -> list[bytes]:
        events = list[bytes]()
        for name in ("created", "in_progress") if stats.is_first else ():
            events.append(self.event(f"response.{name}", response=self.response))
        if delta.reasoning:
            events += self._write("reasoning", delta.reasoning, [])
        # The log-probabilities of tokens that gave no text wait for the next token that
        # does.
        self._logprobs += map(logprob_entry, delta.logprobs)
        is_in_message = bool(self._open and self._open["type"] == "message")
        is_empty = stats.is_last and not (self._items or delta.calls)
        # The rest of a call that has begun comes before any text.
        calls = list(delta.calls)
        if calls and self._open and self._open.get("call_id") == calls[0].id:
            events += self._call(calls.pop(0))
        if delta.text or is_empty or (self._logprobs and is_in_message):
            events += self._write("message", delta.text, self._logprobs)
            self._logprobs = []
        for call in calls:
            events += self._call(call)
        if stats.is_last:
            events += self._finish(delta, stats)
        return events

    def event(self, name: str, /, **fields: Any) -> bytes:
        fields |= {"type": name, "sequence_number": next(self._numbers)}
        return server_sent_event(dumps(fields), name)

    def _write(self, kind: str, text: str, logprobs: list[Any]) -> Iterator[bytes]:
        prefix, part_type = _KINDS[kind]
        if not self._open or self._open["type"] != kind:
            part: dict[str, Any] = {"type": part_type, "text": ""}
            if kind == "message":
                yield from self._start(prefix, type=kind, content=[], role="assistant")
                part |= {"annotations": [], "logprobs": []}
            else:
                yield from self._start(prefix, type=kind, content=[], summary=[])
            self._items[-1]["content"].append(part)
            yield self._part_event("content_part.added", part=part)
        (part,) = self._items[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield self._part_event(f"{part_type}.delta", delta=text, logprobs=logprobs)

    def _call(self, call: ToolCall) -> Iterator[bytes]:
        if not self._open or self._open.get("call_id") != call.id:
            fields = {"call_id": call.id, "name": call.name, "arguments": ""}
            if namespace := self._namespaces.get(call.name):
                fields["namespace"] = namespace
                fields["name"] = call.name.removeprefix(f"{namespace}.")
            yield from self._start("fc", type="function_call", **fields)
        item = self._items[-1]
        item["arguments"] += call.arguments
        yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if call.is_complete:
            yield self._item_event(
                "function_call_arguments.done",
                arguments=item["arguments"],
                name=item["name"],
            )
            yield from self._close("completed")

    def _start(self, prefix: str, **fields: Any) -> Iterator[bytes]:
        yield from self._close("completed")
        identifier = f"{prefix}_{self._id}_{len(self._items)}"
        self._open = {"id": identifier, "status": "in_progress", **fields}
        self._items.append(self._open)
        yield self._item_event("output_item.added", item=self._open)

    def _close(self, status: str) -> Iterator[bytes]:
        if item := self._open:
            for part in item.get("content", ()):
                whole = {"text": part["text"], "logprobs": part.get("logprobs", [])}
                yield self._part_event(f"{part['type']}.done", **whole)
                yield self._part_event("content_part.done", part=part)
            item["status"] = status
            self._open = None
            yield self._item_event("output_item.done", item=item)

    def _finish(
        self, delta: CompletionDelta, stats: GenerationStats
    ) -> Iterator[bytes]:
        is_cut = delta.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        yield from self._close(status)
        # Each token of the prompt that is not read from the KV cache is written to it.
        written_tokens = stats.prompt_tokens - stats.cached_tokens
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.cached_tokens,
                    "cache_write_tokens": written_tokens,
                },
                "output_tokens": stats.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.completion_tokens,
            },
        }
        yield self.event(f"response.{status}", response=self.response)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        if "item" not in fields:
            fields["item_id"] = self._items[-1]["id"]
        return self.event(
            f"response.{name}", output_index=len(self._items) - 1, **fields
        )

    def _part_event(self, name: str, /, **fields: Any) -> bytes:
        return self._item_event(name, content_index=0, **fields)
