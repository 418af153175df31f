import base64
import itertools
import urllib.parse

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.transports.grpc import wire
from mlserver_onnx_openvino.transports.grpc.status import CallError
from tests.support.http2 import framed

GRPC = (b"content-type", b"application/grpc")


def read_all(chunks, limit=100):
    reader, messages = wire.MessageReader(limit), []
    for chunk in chunks:
        reader.feed(chunk)
        messages += [(bytes(m), flag) for m, flag in iter(reader.next_message, None)]
    return messages, reader.buffered_bytes


@given(
    st.lists(st.tuples(st.binary(max_size=30), st.booleans()), max_size=5),
    st.lists(st.integers(0, 180), max_size=12),
)
def test_messages_may_be_cut_anywhere(messages, cuts):
    data = b"".join(framed(*message) for message in messages)
    edges = itertools.pairwise([0, *sorted(cuts), None])
    assert read_all(data[start:end] for start, end in edges) == (messages, 0)


@given(st.lists(st.sampled_from([0, 0, 0, 1, 2, 9]), max_size=20).map(bytes))
def test_any_bytes_are_refused_or_accounted_for(data):
    shortcut = wire.whole_message(data, 100)
    try:
        messages, left = read_all([data])
    except (CallError, wire.MessageTooLong):
        assert shortcut is None
        return
    assert b"".join(framed(*m) for m in messages) == data[: len(data) - left]
    is_one_plain = not left and [flag for _, flag in messages] == [False]
    assert shortcut == (messages[0][0] if is_one_plain else None)


def test_the_limit_is_checked_from_the_prefix_alone():
    assert read_all([framed(bytes(100))[:5]]) == ([], 5)
    with pytest.raises(wire.MessageTooLong):
        read_all([framed(bytes(101))[:5]])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2H", 7200), ("2M", 120), ("2S", 2), ("2m", 2e-3), ("2u", 2e-6), ("2n", 2e-9)],
)
def test_time_out_units(text, seconds):
    headers = wire.read_headers((GRPC, (b"grpc-timeout", text.encode())))
    assert headers.timeout_seconds == pytest.approx(seconds)


@given(st.text("0123456789Sm-. x", max_size=11))
def test_any_other_time_out_is_refused(text):
    headers = (GRPC, (b"grpc-timeout", text.encode()))
    if text[:-1].isdigit() and len(text) <= 9 and text[-1] in "Sm":
        assert wire.read_headers(headers).timeout_seconds <= int(text[:-1])
    else:
        with pytest.raises(CallError, match="grpc-timeout"):
            wire.read_headers(headers)


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=3))
def test_binary_metadata_is_read_with_or_without_padding_and_commas(values):
    metadata = tuple(("k-bin", value) for value in values)
    joined = b",".join(map(base64.b64encode, values))
    for headers in (wire.write_metadata(metadata), [(b"k-bin", joined)]):
        assert wire.read_headers((GRPC, *headers)).metadata == metadata


@given(st.text(min_size=1, max_size=50))
def test_any_message_becomes_a_valid_header(text):
    value = dict(wire.write_status(grpc.StatusCode.INTERNAL, text))[b"grpc-message"]
    assert value.decode("ascii").isprintable()
    assert value == value.strip()
    assert urllib.parse.unquote(value.decode()) == text
