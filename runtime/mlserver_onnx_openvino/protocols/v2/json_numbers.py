"""A JSON array of numbers to a numpy array and back, without Python objects."""

import json
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import simdjson

from ...core.errors import InvalidRequest
from ...core.tensors import Array
from .elements import check_nesting, narrow, to_array

# Parsing in pieces keeps the parser's memory small and in cache, and lets other
# threads take the GIL in between.
_PIECE_BYTES = 256 * 1024
_PIECE_ELEMENTS = 64 * 1024
_WIDE: dict[str, tuple[Any, np.dtype[Any]]] = {
    "f": ("d", np.dtype(np.float64)),
    "i": ("i", np.dtype(np.int64)),
    "u": ("u", np.dtype(np.uint64)),
}
_WHITESPACE = b" \t\r\n"
_VALUES_TO_ZEROS = bytes(c if c in b"[]," else ord("0") for c in range(256))
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_local = _PerThread()


@dataclass(slots=True)
class NumberSpan:
    """The position of an array of numbers in a body, including its brackets."""

    body: bytes
    start: int
    end: int
    is_nested: bool

    def with_nulls_as_nan(self) -> "NumberSpan":
        if self.body.find(b"null", self.start, self.end) < 0:
            return self
        text = self.body[self.start : self.end].replace(b"null", b"NaN")
        return NumberSpan(text, 0, len(text), self.is_nested)

    def read(self, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        count = math.prod(shape)
        if self.is_nested:
            self._check_nesting(shape)
            if not count:
                return np.empty(shape, dtype)
        if self.end - self.start <= _PIECE_BYTES and not self.is_nested:
            values = _parse(self.body[self.start : self.end], dtype)
            value_count = len(values)
        else:
            body = self.body
            start = self.start + 1
            end = self.end - 1
            # Each value takes two bytes at least, whatever the shape may claim.
            values = np.empty(min(count, (end - start + 1) // 2), dtype)
            value_count = 0
            for piece in _pieces(body, start, end):
                flat = piece.translate(_BRACKETS_TO_SPACES) if self.is_nested else piece
                parsed = _parse(b"[%b]" % flat, dtype)
                if not len(parsed) and len(piece) < end - start:
                    raise _malformed()
                if value_count + len(parsed) <= len(values):
                    values[value_count : value_count + len(parsed)] = parsed
                value_count += len(parsed)
        if value_count != count:
            check_nesting([value_count], shape)
        return values.reshape(shape)

    def _check_nesting(self, shape: Sequence[int]) -> None:
        """Compare the brackets and commas with those that the shape calls for."""
        skeleton = bytearray()
        last = b""
        for at in range(self.start, self.end, _PIECE_BYTES):
            piece = self.body[at : min(at + _PIECE_BYTES, self.end)]
            marks = last + piece.translate(_VALUES_TO_ZEROS, _WHITESPACE)
            if b"0[" in marks or b"]0" in marks or (b"0" in marks and 0 in shape):
                raise _malformed()
            skeleton += marks[len(last) :].replace(b"0", b"")
            last = marks[-1:]
        depth = len(skeleton[:64]) - len(skeleton[:64].lstrip(b"["))
        if 1 < depth <= len(shape):
            outer = shape[: depth - 1]
            inner = math.prod(shape[depth - 1 :])
            if math.prod(outer) * max(inner, 1) <= len(skeleton):
                expected = b"[%b]" % (b"," * (inner - 1))
                for size in reversed(outer):
                    expected = b"[%b]" % ((expected + b",") * size)[:-1]
                if skeleton == expected:
                    return
        raise InvalidRequest(f"expected data to be flat, or nested as {list(shape)}")


def _pieces(body: bytes, start: int, end: int) -> Iterator[bytes]:
    while (comma := body.find(b",", start + _PIECE_BYTES, end)) >= 0:
        yield body[start:comma]
        start = comma + 1
    yield body[start:end]


def _parse(text: bytes, dtype: np.dtype[Any]) -> Array:
    if wide := _WIDE.get(dtype.kind):
        # A parser keeps its buffers, so an unusually large piece gets a temporary one.
        parser: Any = (
            _local.parser if len(text) < 2 * _PIECE_BYTES else simdjson.Parser()
        )
        try:
            buffer = parser.parse(text).as_buffer(of_type=wide[0])
        except (TypeError, ValueError, RuntimeError):
            pass
        else:
            return narrow(np.frombuffer(buffer, wide[1]), dtype)
    # The slow path reads booleans, NaN and 1.0 as an integer, and explains any error.
    try:
        values = json.loads(text.decode(), parse_float=_finite)
    except ValueError:
        raise _malformed() from None
    return to_array(values, dtype)


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise InvalidRequest(
            "expected values within the range of FP64", f"got {text:.40}"
        )
    return value


def _malformed() -> InvalidRequest:
    return InvalidRequest("data is not valid JSON")


def write_numbers(array: Array) -> orjson.Fragment:
    """The flattened array, as JSON that holds each value exactly."""
    # orjson needs aligned memory, which a copy has.
    if array.size <= _PIECE_ELEMENTS:
        return orjson.Fragment(_write(array.flatten()))
    flat = array.ravel() if array.flags.aligned else array.flatten()
    pieces = (
        flat[at : at + _PIECE_ELEMENTS] for at in range(0, flat.size, _PIECE_ELEMENTS)
    )
    return orjson.Fragment(b"[%b]" % b",".join(_write(piece)[1:-1] for piece in pieces))


def _write(piece: Array) -> bytes:
    text = orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson has written null, as it does for NaN and both infinities alike.
    return json.dumps(piece.tolist(), separators=(",", ":")).encode()
