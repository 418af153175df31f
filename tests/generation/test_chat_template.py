import pytest

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.generation.chat.template import ChatTemplate
from tests.support import hub

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}]


def render(folder, template=None, longest=1000):
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return ChatTemplate([folder]).render(MESSAGES, longest)


def test_a_template_has_what_transformers_gives_it(tmp_path):
    hub.write(
        tmp_path,
        special_tokens_map={"eos_token": {"content": "</s>"}},
        tokenizer_config={"bos_token": "<s>", "eos_token": "old"},
    )
    template = """{{ bos_token }}
  {% for message in messages * 2 %}
    {% generation %}{{ message.content | tojson }}{% endgeneration %}
    {% break %}
  {% endfor %}
{{ eos_token if add_generation_prompt and tools is none }}{{ strftime_now("%%") }}"""
    assert render(tmp_path, template) == '<s>\n"<é> {{ 1 + 1 }}"</s>%'


def test_the_template_s_own_file_beats_the_tokenizer_s(tmp_path):
    named = [{"name": name, "template": name} for name in ("tool_use", "default")]
    hub.write(tmp_path, tokenizer_config={"chat_template": named})
    assert [render(tmp_path), render(tmp_path, "own")] == ["default", "own"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_can_refuse_but_not_leave_its_sandbox(tmp_path, template, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(tmp_path, template)


def test_an_endless_prompt_is_given_up(tmp_path):
    endless = (
        "{% for a in range(99999) %}{% for b in range(99999) %}x" + 2 * "{% endfor %}"
    )
    assert render(tmp_path, endless, longest=5) == "xxxxxx"


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{% if", "chat_template.jinja")],
)
def test_a_missing_or_broken_template_is_named(tmp_path, template, cause):
    with pytest.raises(LoadError, match=cause):
        render(tmp_path, template)


@pytest.mark.parametrize(("trim", "prompt"), [("", "[a][b "), ("| trim", "[a][b")])
def test_the_assistant_s_last_message_is_continued(tmp_path, trim, prompt):
    loop = f"{{% for m in messages %}}[{{{{ m.content {trim} }}}}]{{% endfor %}}"
    (tmp_path / "chat_template.jinja").write_text(
        loop + "{{ '>' if add_generation_prompt }}"
    )
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b "}]
    assert ChatTemplate([tmp_path]).render(chat, 99) == prompt
