"""The bodies of the inference routes: `infer`, `infer:raw`, `generate`, streams."""

import contextlib
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from ...config.model_info import ModelInfo
from ...core.errors import InvalidRequest, RequestError
from ...core.parameters import flag
from ...core.tensors import listed
from ...tasks.support.media import NOUNS, input_for
from ..codec import INLINE_BYTES, HttpCodec, RestBody, server_sent_event
from ..interface import ModelInterface
from ..json_body import dumps, parse_object
from . import generate
from . import rest as v2_rest
from .codec import V2Codec
from .json_tensors import Frame, cut_data, parse_v2
from .layouts import LayoutCache, RequestLayout, read_layout
from .request import given_id
from .response import V2Response

_ID = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,1024}"|\d{1,18})')
_LEADING_ID = re.compile(rb'\{\s*"id"\s*:\s*"([\w.:-]+)"(?=\s*,)')
# In a body that was not parsed, we look for an id in this many bytes at each end.
_SEARCHED_BYTES = 4096


class RestCodec(V2Codec[RestBody], HttpCodec):
    """The codec for V2 over REST.

    `action` is the last part of the path. Call `set_body` before `decode`.
    """

    _keeps_lists = False

    def __init__(self, action: str, request_id: str | None) -> None:
        super().__init__(request_id)
        self._action = action
        self._is_raw = action == "infer:raw"
        self.is_stream = action.endswith("_stream")
        self._is_flat = action.startswith("generate")
        # Once this is true, `id` is final.
        self.is_parsed = False

    def set_body(self, body: bytes, json_length: int | None) -> None:
        """`json_length` is the value of the binary extension's header, if any."""
        self._body = body
        self._json_length = json_length
        json_bytes = len(body) if json_length is None else json_length
        self.is_small = json_bytes <= INLINE_BYTES

    def drop_body(self) -> None:
        self._body = b""

    def guess_id(self, data: bytes) -> None:
        """Find the id in a body that is partial, too large or not valid JSON."""
        if match := _ID.search(data[:_SEARCHED_BYTES] + data[-_SEARCHED_BYTES:]):
            with contextlib.suppress(orjson.JSONDecodeError):
                self.id = str(orjson.loads(match[1]))

    def _read(self, model: ModelInterface) -> tuple[RequestLayout, Sequence[Any]]:
        layouts = LayoutCache.of(model)
        text = self._body
        binary = None
        if self._json_length is None and (last := layouts.last_frame):
            action, frame, last_layout = last
            if action == self._action and (value := frame.value_in(text)) is not None:
                self.is_parsed = True
                self._is_flat = False
                return last_layout, [value]
        if self._json_length == 0 or (self._json_length is None and input_for(text)):
            return read_layout(model, self._bare_input(model), self._is_raw)
        if self._json_length is not None:
            text, binary = v2_rest.split_body(text, self._json_length)
        rest, values = cut_data(text)
        # Clients that send an id put it first, and it is no part of the layout.
        leading = _LEADING_ID.match(rest)
        leading_id = leading[1].decode() if leading else None
        key = (
            (self._action, binary is None, leading is None),
            rest[leading.end() :] if leading else rest,
        )
        layout = layouts.get(key)
        if layout and (tensors := _values_for(layout, values, binary)):
            self.id = leading_id or self.id
            self.is_parsed = True
            self._is_flat = False
            if len(values) == 1 and not leading:
                layouts.last_frame = self._action, Frame(rest), layout
            return layout, tensors
        message = parse_v2(text, rest, values)
        self.id = given_id(message) or self.id
        self.is_parsed = True
        signature = model.info.signature_for(self._is_raw)
        self._is_flat = self._is_flat and not generate.is_v2(message, signature)
        if self._is_flat:
            return read_layout(
                model, self._flat_to_v2(message, model), self._is_raw, is_flat=True
            )
        if binary is not None:
            v2_rest.attach_binary(message, binary)
        layout, tensors = read_layout(model, message, self._is_raw)
        # Keep the layout only if the shortcut above would have given the same request.
        shortcut = _values_for(layout, values, binary)
        is_same = len(shortcut) == len(tensors) and (
            binary is not None or all(map(operator.is_, shortcut, tensors))
        )
        if is_same and given_id(message) == leading_id and b'"id"' not in key[1]:
            layouts.put(key, layout)
        return layout, tensors

    def _bare_input(self, model: ModelInterface) -> Mapping[str, Any]:
        """Returns the V2 request that a body without any JSON stands for."""
        # The bytes of a tensor may happen to start like those of an image or audio
        # file.
        is_tensor = self._json_length == 0 and _fills_graph(self._body, model.info)
        kind = None if is_tensor else input_for(self._body)
        raw = self._is_raw or model.info.is_for_graph([kind] if kind else [])
        signature = model.info.signature_for(raw)
        self.is_parsed = True
        if self._json_length == 0:
            self._is_flat = False
            is_batched = bool(model.info.declared_batch_size)
            return v2_rest.bare_tensor(self._body, signature, is_batched)
        if [spec.datatype for spec in signature.inputs] != ["BYTES"]:
            task = None if self._is_raw else model.info.task
            task_inputs = model.info.signature.inputs if task else ()
            expected = (
                listed(spec.name for spec in task_inputs) if task_inputs else "tensors"
            )
            raise InvalidRequest(
                f"the body is {NOUNS[str(kind)]}, but the model takes {expected}"
            )
        self._keeps_lists = not raw and generate.keeps_lists({}, model.info)
        # Triton's clients would have sent the header, so the reply is plain JSON.
        return {"inputs": v2_rest.bare_tensor(self._body, signature)["inputs"]}

    def _flat_to_v2(
        self, message: dict[str, Any], model: ModelInterface
    ) -> Mapping[str, Any]:
        names = model.info.signature.input_names
        if names & {"inputs", "data"}:
            # These keys name tensors here, but `parse_v2` read them as V2's.
            message = parse_object(self._body)
        members = generate.merge(message)
        raw = "raw" not in names and flag(members, "raw")
        raw = raw or model.info.is_for_graph(members)
        self._keeps_lists = not raw and generate.keeps_lists(members, model.info)
        return generate.to_v2(members, model.info.signature_for(raw))

    def error_body(self, error: RequestError) -> bytes:
        return dumps({"error": error.as_text(), "id": self.id})

    def _write(self, response: V2Response) -> RestBody:
        if self._is_flat:
            body = generate.write_response(response, self._keeps_lists)
        elif self.is_stream:
            # A server-sent event is text.
            for output in response.outputs:
                output.binary = False
            body, _ = v2_rest.write_response(response)
        else:
            return v2_rest.write_response(response)
        if self.is_stream:
            body = server_sent_event(body)
        return body, None


def _fills_graph(body: bytes, info: ModelInfo) -> bool:
    """Whether the body is a whole number of rows of the graph's first input."""
    return any(
        not len(body) % max(abs(math.prod(spec.shape)) * spec.dtype.itemsize, 1)
        for spec in info.graph_signature.inputs[:1]
        if spec.shape and list(spec.shape).count(-1) <= 1
    )


def _values_for(
    layout: RequestLayout, cut: list[Any], binary: memoryview | None
) -> list[Any]:
    """Returns each input's values if they are all in the JSON or all binary, or else
    nothing.
    """
    if binary is None:
        return cut
    views = []
    end = 0
    for tensor in layout.header.inputs:
        if (size := tensor.parameters.get("binary_data_size")) is None:
            return []
        start = end
        end = end + size
        views.append(binary[start:end])
    return views if end == len(binary) and not cut else []
