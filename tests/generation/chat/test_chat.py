"""Whatever a message holds, it cannot write one of the template's tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from mlserver_onnx_openvino.config.hub.tokenizer import FastVocabulary
from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.generation.chat.encoder import ChatEncoder
from mlserver_onnx_openvino.generation.chat.requests import ChatRequest
from mlserver_onnx_openvino.generation.chat.template import ChatTemplate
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


@pytest.fixture
def prompt_of(tmp_path):
    def render(template, messages, **fields):
        (tmp_path / "chat_template.jinja").write_text(template)
        vocabulary = FastVocabulary(generators.tokenizer())
        encoder = ChatEncoder(ChatTemplate([tmp_path]), vocabulary)
        ids = encoder.encode(ChatRequest(messages, **fields), 999)
        return "".join("§" if token == START else chr(token) for token in ids)

    return render


def chat(**contents):
    """Each keyword is a role, with any digit after it."""
    return [{"role": r.rstrip("2"), "content": text} for r, text in contents.items()]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("string", "['a < 3 <s>']"),
        ("tojson(ensure_ascii=true)", '["a < 3 <s>"]'),
        ("pprint", "['a < 3 <s>']"),
        ("first | upper", "A < 3 <S>"),
        ("first | escape", "a &lt; 3 &lt;s&gt;"),
        ("first | urlencode", "a%20%3C%203%20%3Cs%3E"),
    ],
)
def test_a_filter_gets_the_callers_own_characters(prompt_of, filters, expected):
    template = "<s>{{ [messages[0].content] | " + filters + " }}<s>"
    assert prompt_of(template, chat(user="a < 3 <s>")) == f"§{expected}§"


TURN_OF = "{{ m.role }}:{{ m.content }};"
OTHERS = "{% for m in messages if m.role != 'system' %}" + TURN_OF + "{% endfor %}"
FIRST_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}"
)
ALTERNATING = (
    "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ raise_exception('roles must alternate') }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}" + TURN_OF + "{% endfor %}",
            "system:a;system:b;user:c;",
        ),
        (FIRST_SYSTEM + OTHERS, "a\n\nb|user:c;"),
        (ALTERNATING + FIRST_SYSTEM + OTHERS, "a\n\nb|user:c;"),
        (OTHERS, "user:a\n\nb\n\nc;"),
    ],
)
def test_every_system_message_reaches_the_model(prompt_of, template, expected):
    assert prompt_of(template, chat(system="a", system2="b", user="c")) == expected


def test_the_text_that_came_with_a_call_reaches_the_model(prompt_of):
    template = (
        "{% for m in messages %}{% if m.tool_calls %}"
        "{{ m.tool_calls[0].function | tojson }};"
        "{% else %}" + TURN_OF + "{% endif %}{% endfor %}"
    )
    call = {"function": {"name": "f", "arguments": {"city": "Oslo"}}}
    messages = chat(user="a", assistant="b", tool="c")
    messages[1]["tool_calls"] = [call]
    written = json.dumps(call["function"])
    assert prompt_of(template, messages) == f"user:a;assistant:b;{written};tool:c;"


def test_a_message_that_the_template_drops_is_an_error(prompt_of):
    with pytest.raises(InvalidRequest, match="leave out a message of the role 'user'"):
        prompt_of("{{ messages[-1].content }}", chat(user="a", assistant="", user2="c"))
