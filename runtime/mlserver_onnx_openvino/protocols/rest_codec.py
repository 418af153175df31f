"""The bodies of the inference routes: `infer`, `infer:raw`, `generate`, streams."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import orjson

from ..core.errors import InvalidRequest
from ..core.images import is_image_file
from ..core.messages import ModelInfo
from . import generate, v2_rest
from .codec import V2Codec
from .json_body import parse_object
from .v2_request import INLINE_BYTES, flag, given_id
from .v2_response import V2Response

_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,1024}"|\d{1,18})')
# An id is looked for in this many bytes at each end of a body that was not parsed.
_SEARCHED_BYTES = 4096

# A reply's body, and the length of its JSON if binary tensors follow that.
RestBody = tuple[bytes, int | None]


class RestCodec(V2Codec[RestBody]):
    """`action` is the last part of the path. Call `set_body` before `decode`."""

    def __init__(self, action: str, request_id: str | None) -> None:
        super().__init__(request_id)
        self.raw = action == "infer:raw"
        self.is_stream = action.endswith("_stream")
        self._is_flat = action.startswith("generate")
        # Once this is true, `id` is final.
        self.is_parsed = False

    def set_body(self, body: bytes, json_length: int | None) -> None:
        """`json_length` is the value of the binary extension's header, if any."""
        self._body, self._json_length = body, json_length
        json_bytes = len(body) if json_length is None else json_length
        self.is_small = json_bytes <= INLINE_BYTES

    def drop_body(self) -> None:
        self._body = b""

    def guess_id(self, data: bytes) -> None:
        """Find the id in a body that is partial, too large or not valid JSON."""
        if found := _ID.search(data[:_SEARCHED_BYTES] + data[-_SEARCHED_BYTES:]):
            with contextlib.suppress(orjson.JSONDecodeError):
                self.id = str(orjson.loads(found[1]))

    def _read(self, info: ModelInfo) -> Mapping[str, Any]:
        body, signature = self._body, info.signature_for(self.raw)
        if self._json_length == 0:
            self.is_parsed, self._is_flat = True, False
            return v2_rest.bare_tensor(body, signature)
        if self._json_length is None and is_image_file(body):
            if [spec.datatype for spec in signature.inputs] != ["BYTES"]:
                raise InvalidRequest(
                    "the body is a picture, but the model takes tensors"
                )
            # Triton's clients would have sent the header, so the reply is plain JSON.
            self.is_parsed = True
            return {"inputs": v2_rest.bare_tensor(body, signature)["inputs"]}
        message, binary = v2_rest.split_body(body, self._json_length)
        self.id, self.is_parsed = given_id(message) or self.id, True
        self._is_flat = self._is_flat and not generate.is_v2(message, signature)
        if not self._is_flat:
            if self._json_length is not None:
                v2_rest.attach_binary(message, binary)
            return message
        if signature.input_names & {"inputs", "data"}:
            # These keys name tensors here, but `split_body` read them as V2's.
            message = parse_object(body)
        members = generate.merge(message)
        raw = "raw" not in signature.input_names and flag(members, "raw")
        return generate.to_v2(members, info.signature_for(raw))

    def _write(self, response: V2Response) -> RestBody:
        if self._is_flat:
            return generate.write_response(response), None
        if self.is_stream:  # A server-sent event is text.
            for output in response.outputs:
                output.binary = False
        return v2_rest.write_response(response)
