"""Reads a `multipart/form-data` body."""

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ..core.errors import InvalidRequest

_MOST_PARTS = 64
_LONGEST_HEAD_BYTES = 8192


def parse_form(data: bytes, content_type: bytes) -> list[tuple[str, bytes]]:
    """Each part's name and content, in order."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequest(
            "expected a multipart/form-data body, as from curl -F file=@speech.wav"
        )
    reader = _Reader()
    names = (name for name in vars(_Reader) if name.startswith("on_"))
    callbacks: Any = {name: getattr(reader, name) for name in names}
    try:
        MultipartParser(options[b"boundary"], callbacks).write(data)
    except FormParserError as error:
        raise InvalidRequest(f"the form is broken: {error!s:.100}") from None
    if not reader.is_whole:
        raise InvalidRequest("the form ends before its last boundary")
    return [(name, b"".join(pieces)) for name, pieces in reader.parts]


class _Reader:
    """The `on_` methods are the parser's."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, list[memoryview]]] = []
        self.is_whole = False
        self._head_bytes = 0
        self._name = b""
        self._field = b""
        self._value = b""

    def on_part_begin(self) -> None:
        self._name = b""
        self._head_bytes = 0
        if len(self.parts) == _MOST_PARTS:
            raise InvalidRequest(f"the form has over {_MOST_PARTS} parts")

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._field += self._counted(data, start, end)

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += self._counted(data, start, end)

    def on_header_end(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._name = parse_options_header(self._value)[1].get(b"name", b"")
        self._field = b""
        self._value = b""

    def on_headers_finished(self) -> None:
        self.parts.append((self._name.decode(errors="replace"), []))

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1][1].append(memoryview(data)[start:end])

    def on_end(self) -> None:
        self.is_whole = True

    def _counted(self, data: bytes, start: int, end: int) -> bytes:
        self._head_bytes += end - start
        if self._head_bytes > _LONGEST_HEAD_BYTES:
            raise InvalidRequest(
                f"a part's headers are over {_LONGEST_HEAD_BYTES} bytes"
            )
        return data[start:end]
