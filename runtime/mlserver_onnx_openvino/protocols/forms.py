"""Reads a `multipart/form-data` body."""

import io
import math
from typing import cast

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from ..core.errors import InvalidRequest

_MAX_PARTS = 64
_MULTIPART = "multipart/form-data"


def parse_form(data: bytes, content_type: bytes) -> list[tuple[str, bytes]]:
    """Returns each part's name and content, in order."""
    media_type, options = parse_options_header(content_type)
    boundary = options.get(b"boundary")
    if media_type.lower() != _MULTIPART.encode() or not boundary:
        raise InvalidRequest(
            f"expected a {_MULTIPART} body, as from curl -F file=@speech.wav"
        )
    parts: list[tuple[str, bytes]] = []
    is_complete = False

    def add(name: bytes | None, content: bytes) -> None:
        if len(parts) == _MAX_PARTS:
            raise InvalidRequest(f"the form has over {_MAX_PARTS} parts")
        parts.append(((name or b"").decode(errors="replace"), content))

    def on_field(field: Field) -> None:
        add(field.field_name, field.value or b"")

    def on_file(file: File) -> None:
        add(file.field_name, cast(io.BytesIO, file.file_object).getvalue())

    def on_end() -> None:
        nonlocal is_complete
        is_complete = True

    # The body is in memory already, so no file needs to go to disk.
    config = {"MAX_MEMORY_FILE_SIZE": math.inf}
    try:
        parser = FormParser(
            _MULTIPART, on_field, on_file, on_end, boundary, None, config
        )
        parser.write(data)
    except FormParserError as error:
        raise InvalidRequest(f"the form is broken: {error!s:.100}") from None
    if not is_complete:
        raise InvalidRequest("the form ends before its last boundary")
    return parts
