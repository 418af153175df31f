"""Reads tool calls in any `ToolFormat`, and passes their arguments on as JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any, Protocol

from ..reader import Reader, Reading
from .formats import (
    SLOT,
    JsonArguments,
    JsonCall,
    Keywords,
    Tags,
    ToolFormat,
    pieces,
    trigger_of,
)
from .properties import is_free_text, property_of, typed
from .values import Malformed, ValueReader, as_json, escaped

_NAME_CHARACTER = re.compile(r"[\w.-]")
_SLOT_CHARACTER = re.compile(r"[\w-]")
# Models write a list of JSON calls, or separate them so, whatever their template does.
_BEFORE_OBJECT = re.compile(r"[\s,;]")
_ARGUMENT_KEYS = ("arguments", "parameters")
# A JSON call may have these keys too. With any other, it may be an ordinary answer.
_HARMLESS_KEYS = ("type", "id", "tool_call_id")


class CallSink(Protocol):
    """Gets each call as it is read. A call that is not ended has broken off."""

    def begin(self, name: str) -> None: ...

    def write(self, arguments: str) -> None: ...

    def end(self) -> None: ...


class CallReader:
    """Its methods raise `Malformed`. `tools` has each tool's schema by its name."""

    def __init__(
        self,
        reader: Reader,
        tool_format: ToolFormat,
        tools: Mapping[str, dict[str, Any]],
        sink: CallSink,
    ) -> None:
        self._reader = reader
        self._format = tool_format
        self._tools = tools
        self._sink = sink
        self._in_own_list = False

    def first_call(self) -> Reading[None]:
        """Reads the opening, and the call after it."""
        reader = self._reader
        opening = self._format.opening
        if isinstance(self._format.syntax, JsonCall):
            yield from self._skip(opening)
            yield from reader.skip_space()
            self._in_own_list = yield from reader.take("[")
        elif not (yield from self._take(opening)):
            raise Malformed
        yield from self._call()

    def next_call(self) -> Reading[None]:
        """Reads a separator, and the call after it."""
        separator = self._format.separator
        if isinstance(self._format.syntax, JsonCall):
            yield from self._reader.take_while(_BEFORE_OBJECT)
        elif separator is None or not (yield from self._take(separator)):
            raise Malformed
        yield from self._call()

    def closing(self) -> Reading[None]:
        """Moves past as much of the closing as the model has written."""
        yield from self._skip("]" if self._in_own_list else "")
        yield from self._skip(self._format.closing)
        yield from self._reader.skip_space()

    def _call(self) -> Reading[None]:
        syntax = self._format.syntax
        if isinstance(syntax, JsonCall):
            yield from self._json_call(syntax)
            return
        name = yield from self._name()
        yield from self._skip(self._format.middle)
        write = self._sink.write
        match syntax:
            case JsonArguments():
                yield from self._begin_at("{", name)
                yield from ValueReader(self._reader, write).members("{}", ":")
            case Keywords(brackets, assignment, quote):
                yield from self._begin_at(brackets[0], name)
                values = ValueReader(self._reader, write, quote)
                yield from values.members(brackets, assignment)
            case Tags():
                self._sink.begin(name)
                yield from self._tagged_arguments(syntax, self._tools[name])
        self._sink.end()

    def _name(self) -> Reading[str]:
        reader = self._reader
        yield from reader.skip_space()
        start = reader.at
        for name in sorted(self._tools, key=len, reverse=True):
            reader.at = start
            if (yield from reader.take(name)):
                if _NAME_CHARACTER.match((yield from reader.peek())):
                    raise Malformed
                return name
        raise Malformed

    def _begin_at(self, bracket: str, name: str) -> Reading[None]:
        yield from self._reader.skip_space()
        if (yield from self._reader.peek()) != bracket:
            raise Malformed
        self._sink.begin(name)

    def _json_call(self, syntax: JsonCall) -> Reading[None]:
        """The arguments are passed on as they come, if the name came before them."""
        reader = self._reader
        written: list[str] = []
        values = ValueReader(reader, written.append)

        def read(part: Reading[None]) -> Reading[str]:
            written.clear()
            yield from part
            return "".join(written)

        members: dict[str, str] = {}
        name = None
        yield from values.expect("{")
        while (yield from values.has_next("}", not members)):
            key = json.loads((yield from read(values.key())))
            yield from values.expect(":")
            yield from reader.skip_space()
            if key in (syntax.arguments_key, *_ARGUMENT_KEYS):
                key = "arguments"
                if name and (yield from reader.peek()) == "{":
                    self._sink.begin(name)
                    yield from ValueReader(reader, self._sink.write).members("{}", ":")
                    self._sink.end()
                    yield from self._skip_members(values)
                    return
            members[key] = yield from read(values.value())
            if key in (syntax.name_key, "name"):
                name = json.loads(members[key], parse_int=float)
                if not (isinstance(name, str) and name in self._tools):
                    raise Malformed
        if name is None:
            raise Malformed
        arguments = _arguments_among(members, syntax)
        self._sink.begin(name)
        self._sink.write(arguments)
        self._sink.end()

    def _skip_members(self, values: ValueReader) -> Reading[None]:
        """Skips the rest of a JSON call. Models often forget its last brace."""
        start = self._reader.at
        try:
            while (yield from values.has_next("}", is_first=False)):
                yield from values.key()
                yield from values.expect(":")
                yield from values.value()
        except Malformed:
            self._reader.at = start

    def _tagged_arguments(self, tags: Tags, schema: dict[str, Any]) -> Reading[None]:
        reader = self._reader
        write = self._sink.write
        write("{")
        comma = ""
        while (yield from self._take(tags.before_key)):
            key_end = pieces(tags.before_text.lstrip())[0]
            key = (yield from self._text_until(key_end)).strip()
            reader.at -= len(key_end)
            write(f'{comma}"{escaped(key)}": ')
            comma = ", "
            yield from self._tagged_value(tags, property_of(schema, key), schema)
        # Nothing else shows that the arguments are complete.
        start = reader.at
        for mark in filter(None, (self._format.closing, self._format.separator)):
            if (yield from self._take("".join(pieces(mark.lstrip())[:1]))):
                reader.at = start
                write("}")
                return
        raise Malformed

    def _tagged_value(
        self, tags: Tags, schema: dict[str, Any], root: dict[str, Any]
    ) -> Reading[None]:
        reader = self._reader
        write = self._sink.write
        is_text = yield from self._take(tags.before_text)
        if not (is_text or (yield from self._take(tags.before_json))):
            raise Malformed
        if tags.before_text == tags.before_json:
            is_text = is_free_text(schema)
        # White space belongs to the value, except for what the template itself writes.
        yield from reader.take(tags.before_text[len(tags.before_text.rstrip()) :])
        end = trigger_of(tags.after_value)
        padding, _, rest = tags.after_value.partition(end)
        if is_text:
            write('"')
            has_end = yield from reader.copy_until(
                end,
                lambda text: write(escaped(text)),
                lambda text: text.removesuffix(padding),
            )
            if not has_end:
                raise Malformed
            write('"')
        else:
            text = yield from self._text_until(end)
            write(typed(text.removesuffix(padding), schema, root))
        yield from self._skip(rest)

    def _text_until(self, mark: str) -> Reading[str]:
        parts: list[str] = []
        if not (yield from self._reader.copy_until(mark, parts.append)):
            raise Malformed
        return "".join(parts)

    def _take(self, mark: str) -> Reading[bool]:
        """Moves past a whole mark, with any white space in it, or not at all."""
        start = self._reader.at
        for piece in pieces(mark):
            if not (yield from self._take_piece(piece)):
                self._reader.at = start
                return False
        return True

    def _skip(self, mark: str) -> Reading[None]:
        """Moves past those pieces of a mark that are there, such as all but an id."""
        for piece in pieces(mark):
            yield from self._take_piece(piece)

    def _take_piece(self, piece: str) -> Reading[bool]:
        reader = self._reader
        if piece.isspace():
            return True
        yield from reader.skip_space()
        if piece == SLOT:
            return bool((yield from reader.take_while(_SLOT_CHARACTER)))
        return (yield from reader.take(piece))


def _arguments_among(members: dict[str, str], syntax: JsonCall) -> str:
    """`members` has the JSON of each value of a call."""
    arguments: str | None = members.get("arguments")
    if arguments is None:
        if members.keys() - {"name", syntax.name_key, *_HARMLESS_KEYS}:
            raise Malformed
        return "{}"
    if arguments.startswith('"'):
        # As in OpenAI's replies, they are JSON within a string.
        arguments = as_json(json.loads(arguments).encode(errors="replace").decode())
    if arguments == "null":
        return "{}"
    if not (arguments and arguments.startswith("{")):
        raise Malformed
    return arguments
