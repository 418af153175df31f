"""A request on an inference path: `infer`, `infer:raw`, `generate`, streams."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from typing import Any

import orjson
from starlette.types import Receive

from ..core.errors import InvalidRequest
from ..core.images import is_image_file
from ..core.messages import ModelInfo
from ..protocols import generate
from ..protocols import v2_rest as rest
from ..protocols.json_body import parse_object
from ..protocols.v2_request import INLINE_BYTES, flag, given_id
from ..protocols.v2_response import V2Response
from ..serving.admission import Permit
from .bodies import (
    JSON,
    HeaderList,
    Headers,
    compress_body,
    inflate_body,
    is_compressed,
    read_body,
)
from .exchange import Exchange
from .watchman import Watch

_HEADER_LENGTH = rest.HEADER_LENGTH.lower().encode()
_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,1024}"|\d{1,18})')
_PEEKED_BYTES = 4096
_PEEK_SECONDS = 0.05


class HttpExchange(Exchange[tuple[HeaderList, bytes]]):
    def __init__(
        self,
        action: str,
        headers: Headers,
        receive: Receive,
        watch: Watch,
        may_compress: bool,
    ) -> None:
        super().__init__(headers.get(b"x-request-id", b"").decode(errors="replace"))
        self.raw = action == "infer:raw"
        self._flat = action.startswith("generate")
        self._streamed = action.endswith("_stream")
        self._headers, self._receive = headers, receive
        self._accepted = headers.get(b"accept-encoding") if may_compress else None
        self._chunks: list[bytes] = []
        self._parsed = False
        self._watch = watch

    async def receive(self, ticket: Permit) -> bool:
        self._compressed = is_compressed(self._headers)
        self._json_length = self._read_json_length()

        def on_chunk(size: int) -> None:
            self._watch.rounds = 0
            ticket.charge(size)

        body = await read_body(self._receive, self._headers, self._chunks, on_chunk)
        self._watch.has_body = True
        is_plain = self._json_length is None or self._compressed
        return (len(body) if is_plain else self._json_length or 0) <= INLINE_BYTES

    def read(self, model: ModelInfo, inline: bool) -> Mapping[str, Any]:
        (body,) = self._chunks
        if self._compressed:
            body = inflate_body(body, inline)
            self.inflated = len(body)
        signature = model.signature_for(self.raw)
        if self._json_length == 0:
            self._parsed, self._flat = True, False
            return rest.bare_tensor(body, signature)
        if self._json_length is None and is_image_file(body):
            if [spec.datatype for spec in signature.inputs] != ["BYTES"]:
                raise InvalidRequest(
                    "the body is a picture, but the model takes tensors"
                )
            # No Triton client sent this, so the reply is for people to read.
            self._parsed = True
            return {"inputs": rest.bare_tensor(body, signature)["inputs"]}
        message, binary = rest.split_body(body, self._json_length)
        self.id, self._parsed = given_id(message) or self.id, True
        self._flat = self._flat and not generate.is_v2(message, signature)
        if not self._flat:
            if self._json_length is not None:
                rest.attach_binary(message, binary)
            return message
        if signature.input_names & {"inputs", "data"}:
            message = parse_object(body)  # Undo V2's reading of these keys.
        members = generate.merge(message)
        raw = "raw" not in signature.input_names and flag(members, "raw")
        return generate.to_v2(members, model.signature_for(raw))

    def write(self, reply: V2Response) -> tuple[HeaderList, bytes]:
        headers, json_length = [JSON], None
        if self._streamed:
            for output in reply.outputs:
                output.binary = False
        if self._flat:
            body = generate.write_reply(reply)
        else:
            body, json_length = rest.write_reply(reply)
        if self._streamed:
            kind = b"text/event-stream; charset=utf-8"
            return [(b"content-type", kind)], b"data: %b\n\n" % body
        if json_length is not None:
            headers = [
                (b"content-type", b"application/octet-stream"),
                (_HEADER_LENGTH, b"%d" % json_length),
            ]
        if self._accepted:
            body = compress_body(body, self._accepted, headers)
        return headers, body

    async def find_id(self) -> None:
        """Look for the id in a body that is unread, too large or not valid JSON."""
        chunks, self._chunks = self._chunks, []  # A refusal holds no body.
        if self._parsed:
            return
        if not chunks and b"expect" not in self._headers:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PEEK_SECONDS):
                    chunks.append((await self._receive()).get("body", b""))
        start = b"".join(chunks[:1])
        ends = start[:_PEEKED_BYTES] + start[-_PEEKED_BYTES:]
        if found := _ID.search(ends):
            with contextlib.suppress(orjson.JSONDecodeError):
                self.id = str(orjson.loads(found[1]))

    def _read_json_length(self) -> int | None:
        text = self._headers.get(_HEADER_LENGTH)
        if text is not None and not (text.isdigit() and len(text) < 19):
            raise InvalidRequest(
                f"expected a number as {rest.HEADER_LENGTH}, got "
                f"{text.decode('latin-1')!r:.40}"
            )
        return None if text is None else int(text)
