from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.generation.outputs import TokenLogprob
from mlserver_onnx_openvino.protocols.openai.text_offsets import TextOffsets


def entries(*tokens):
    return [TokenLogprob(token, 0.0, []) for token in tokens]


@given(st.text("aé日🙂 ", max_size=8), st.booleans())
def test_each_byte_has_the_offset_of_its_character(text, is_held_back):
    tokens = entries(*(bytes([byte]) for byte in text.encode()))
    expected = [at for at, character in enumerate(text) for _ in character.encode()]
    assert TextOffsets().add("" if is_held_back else text, tokens) == expected


def test_what_the_text_lacks_takes_no_room():
    tokens = entries(b"<s>", b" Hi", b" there", b"</s>")
    assert TextOffsets().add("Hi there", tokens) == [0, 0, 2, 8]
