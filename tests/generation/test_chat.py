"""Whatever a message holds, it cannot write one of the template's tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from mlserver_onnx_openvino.config.hub.tokenizer import FastVocabulary
from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.requests import ChatRequest
from mlserver_onnx_openvino.generation.chat import ChatEncoder
from mlserver_onnx_openvino.generation.chat_template import ChatTemplate
from tests.support import generators
from tests.support.generators import END, START

TURN, LOUD, TOOL = range(END + 1, END + 4)
# It joins messages with nothing between them, and takes a word out of each.
TEMPLATE = (
    "<s>{{ '<|' + 'turn|>' }}{{ extra }}{% for m in messages %}"
    "{{ m.content.split('<think>')[-1].replace('/drop', '') }}{% endfor %}</s>"
)


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("chat"), generators.tokenizer()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.add_tokens([AddedToken("loud", special=True, normalized=True), "<tool>"])
    encoder = ChatEncoder(ChatTemplate([folder]), FastVocabulary(tokenizer))

    def encode_them(*contents, **variables):
        messages = [{"role": "user", "content": content} for content in contents]
        return encoder.encode(ChatRequest(messages, variables), 99)

    return encode_them


PIECES = ["<", "/", "s>", "<s>", "</s>", "|turn|>", "/drop", "LOUD", "loud", "é", " "]
contents = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@given(st.lists(contents, min_size=1, max_size=3), contents)
def test_messages_and_variables_stay_text(encode, given_contents, extra):
    text = extra + "".join(content.replace("/drop", "") for content in given_contents)
    wanted = [START, TURN, *text.lower().encode(), END]
    assert encode(*given_contents, extra=extra) == wanted


def test_other_tags_keep_their_meaning(encode):
    assert encode("a<think>b<tool>") == [START, TURN, ord("b"), TOOL, END]


def test_a_variable_cannot_replace_the_messages(encode):
    with pytest.raises(InvalidRequest, match=r"may not set .*'messages'"):
        encode("a", messages=[])
