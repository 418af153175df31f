"""Chat templates in each family of tool calls, and a model that makes a call."""

from tokenizers import Tokenizer, decoders, models

from tests.support import generators, graphs, hub
from tests.support.generators import SCRIPT

_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
_CALLS = {
    "hermes": "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n"
    "</tool_call>{% endfor %}",
    "mistral": "[TOOL_CALLS] "
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "llama": '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}',
    "named": "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]"
    "{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    "xml": "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}",
    "typed": "<|calls|>{% for c in m.tool_calls %}<call to='{{ c.function.name }}'>"
    "{% for k, v in c.function.arguments.items() %}"
    "<arg key='{{ k }}' text='{{ v is string }}'>"
    "{{ v if v is string else v | tojson }}</arg>{% endfor %}</call>"
    "{% endfor %}<|done|>",
    "python": "<|call|>[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]",
    "quoted": "{% for c in m.tool_calls %}<|call|>{{ c.function.name ~ '{' }}"
    "{% for k, v in c.function.arguments.items() %}{{ k }}:"
    "{{ '<|q|>' ~ v ~ '<|q|>' if v is string else v | tojson }}"
    "{{ ',' if not loop.last }}{% endfor %}}<|done|>{% endfor %}",
}
TEMPLATES = {
    name: _TOOLS + "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    f"{{% if 'tool_calls' in m %}}{calls}{{% endif %}}{{% endfor %}}"
    "{% if add_generation_prompt %}<s>assistant:{{ start | default('!') }}{% endif %}"
    for name, calls in _CALLS.items()
}
# These take the place of the script's bytes, so "!" is answered with them and "X.Y".
PHRASES = [
    *("<think>", "Which city?", "</think>", "<tool_call>"),
    *(
        '\n{"name": "weather", ',
        '"arguments": {"city": ',
        '"Oslo"}}',
        "\n",
        "</tool_call>",
    ),
]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Oslo", "Lima"]}},
}
COUNT = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 99}},
    "required": ["n"],
    "additionalProperties": False,
}


def save(folder, template="hermes"):
    """The closing mark is a special token, and the others are not."""
    generators.save_decoder_only(folder)
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    for byte, phrase in zip(SCRIPT.encode()[1:], PHRASES, strict=False):
        pieces[byte] = phrase
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    made.add_special_tokens(["<s>", "</s>", "</tool_call>"])
    made.add_tokens(["<think>", "</think>", "<tool_call>"])
    made.save(str(folder / "tokenizer.json"))
    graphs.save_settings(folder, {"providers": ["CPUExecutionProvider"]})
    return hub.write(folder, tokenizer_config={"chat_template": TEMPLATES[template]})
