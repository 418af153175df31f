import contextlib

import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.protocols.forms import parse_form
from mlserver_onnx_openvino.protocols.openai.subtitles import subtitles
from mlserver_onnx_openvino.tasks.speech.transcript import Segment

# The contents hold the start of the boundary.
PIECES = st.lists(
    st.sampled_from([b"\r\n", b"--", b"bound", b"\r\n--boundar", b"\0\xff"])
)
FIELDS = st.lists(
    st.tuples(st.text("ab[]é ", min_size=1), PIECES.map(b"".join)),
    min_size=1,
    max_size=5,
)


def form_of(fields):
    body, kind = urllib3.encode_multipart_formdata(fields, "boundary")
    return body, kind.encode()


@given(FIELDS)
def test_a_form_is_read_as_it_was_written(fields):
    assert parse_form(*form_of(fields)) == fields


@given(FIELDS, st.integers(0, 300), st.binary(max_size=3))
def test_a_cut_form_is_refused_and_a_damaged_one_never_crashes(fields, at, patch):
    body, kind = form_of(fields)
    with pytest.raises(InvalidRequest):
        parse_form(body[: min(at, len(body) - 4)], kind)
    with contextlib.suppress(InvalidRequest):
        assert len(parse_form(body[:at] + patch + body[at + 1 :], kind)) <= len(fields)


def test_too_many_parts_are_refused():
    with pytest.raises(InvalidRequest, match="over 64 parts"):
        parse_form(*form_of([("a", b"")] * 65))


def test_a_cue_keeps_its_text_as_text():
    segments = [Segment(0, 3661.5, 3662.0, " <b>\n\n1 ---> 2", [], 0, 0, 0, 0)]
    srt = "1\n01:01:01,500 --> 01:01:02,000\n<b> 1 -> 2\n\n"
    assert subtitles(segments, "srt") == srt
    assert subtitles(segments, "vtt").endswith("02.000\n&lt;b&gt; 1 ---&gt; 2\n\n")
