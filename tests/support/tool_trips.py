"""Takes a chat template through a tool call and its result, without a model."""

import json
import re

import jsonschema
import numpy as np

from mlserver_onnx_openvino.config.hub.tokenizer import FastVocabulary
from mlserver_onnx_openvino.generation.chat.answers import chat_shape
from mlserver_onnx_openvino.generation.chat.encoder import ChatEncoder
from mlserver_onnx_openvino.generation.chat.grammars.client import GrammarCompiler
from mlserver_onnx_openvino.generation.chat.output_parser import Thinking
from mlserver_onnx_openvino.generation.chat.requests import ChatRequest, Tool
from mlserver_onnx_openvino.generation.chat.template import ChatTemplate
from mlserver_onnx_openvino.generation.chat.tool_probing import as_template_tool
from mlserver_onnx_openvino.generation.chat.tools.formats import trigger_of
from mlserver_onnx_openvino.generation.outputs import CompletionDelta
from mlserver_onnx_openvino.generation.sampling_params import SamplingParams
from tests.support import generators, hub

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "code": {"type": "string", "enum": ["12", "34"], "description": "Its code"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "Span"},
        "wind": {"type": "boolean", "description": "Whether to tell of it"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    Tool("get_weather", "Tells the weather", SCHEMA, is_strict=True),
    Tool("get", "Tells the time", NOTHING, is_strict=True),
]
CALLS = [
    ("get_weather", {"city": "東京", "code": "12", "days": 3, "wind": True}),
    ("get", {}),
]
QUESTION = [{"role": "user", "content": "Is it cold?"}]
# Real tokenizers have such tags as special tokens.
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+>|\[/?[A-Z_]{4,}\]")


def answered(calls):
    """The chat so far, with the ids that a client gives."""
    answer = {"role": "assistant", "content": "", "tool_calls": []}
    messages = [*QUESTION, answer]
    for number, (name, arguments) in enumerate(calls):
        identifier = f"call_Zx81kQ20a{number}"
        function = {"name": name, "arguments": arguments}
        answer["tool_calls"].append(
            {"id": identifier, "type": "function", "function": function}
        )
        result = {"tool_call_id": identifier, "content": f"Result {number}"}
        messages.append({"role": "tool", **result})
    return messages


class Trip:
    def __init__(self, folder, source, added_tokens=()):
        hub.write(folder, tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
        tokenizer = generators.tokenizer()
        tokenizer.add_special_tokens(sorted({*_SPECIAL.findall(source), *added_tokens}))
        self.vocabulary = FastVocabulary(tokenizer)
        self.template = ChatTemplate([folder], source=source)
        self.encoder = ChatEncoder(self.template, self.vocabulary, [generators.END])
        self._compiler = GrammarCompiler(self.vocabulary, self.vocabulary.size)

    def prompt(self, messages):
        ids = self.encoder.encode(ChatRequest(messages, tools=TOOLS), 1 << 16)
        return self.vocabulary.decode(ids, shows_special=True)

    def complete(self):
        """The model's answer is what the template itself writes for the calls."""
        assert all(tool.description in self.prompt(QUESTION) for tool in TOOLS)
        tool_format = self.encoder.tools.tool_format
        calls = CALLS[:1] if tool_format.separator is None else CALLS
        tools = list(map(as_template_tool, TOOLS))
        text = self.template.fill(answered(calls), 1 << 16, True, {}, tools)
        text = text.partition(QUESTION[0]["content"])[2].partition("Result 0")[0]
        start = text.index(trigger_of(tool_format.opening) or "{")
        assert self._parsed(self._shape(), text[start:])[0] == calls, text
        prompt = self.prompt(answered(CALLS))
        assert "Result 0" in prompt and "Result 1" in prompt
        assert "東京" in prompt or "\\u6771" in prompt

    def complete_by_chance(self, seed):
        """A model that picks tokens at random must still make calls that fit."""
        shape = self._shape(must_call=True)
        sampling = SamplingParams(9999, end_tokens=(generators.END,))
        follow = shape.grammar.follow(sampling, 0)
        random = np.random.default_rng(seed)
        tokens = []
        ending = self._text_ending()
        while tokens[-1:] != [generators.END]:
            scores = random.random(self.vocabulary.size, np.float32)
            # Free text would never end by chance, so its ending is made likely.
            begun = [
                n for n in range(len(ending)) if tokens[-n - 1 :] == ending[: n + 1]
            ]
            done = max(begun, default=-1) + 1
            scores[ending[done % len(ending)]] += 1
            follow(tokens, scores)
            tokens.append(int(scores.argmax()))
            assert len(tokens) < 5000
        shape.grammar.close()
        hidden = {
            n for n, t in self.vocabulary.special_tokens.items() if t not in shape.marks
        }
        text = self.vocabulary.decode([t for t in tokens if t not in hidden], True)
        calls, content = self._parsed(shape, text)
        assert calls and not content.strip(), text
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMA if name == "get_weather" else NOTHING)

    def _text_ending(self):
        syntax = vars(self.encoder.tools.tool_format.syntax)
        ending = syntax.get("after_value") or syntax.get("quote") or '"'
        return self.vocabulary.encode([f"~{ending}"])[0]

    def _shape(self, **fields):
        tools = TOOLS if fields else [Tool(t.name, "", t.parameters) for t in TOOLS]
        chat = ChatRequest(QUESTION, tools=tools, streams_calls=True, **fields)
        tool_format = self.encoder.tools.tool_format
        return chat_shape(chat, None, tool_format, Thinking.NEVER, self._compiler)

    def _parsed(self, shape, text):
        parser = shape.new_parser()
        answer = CompletionDelta()
        content = "".join(parser.feed(character, False, answer) for character in text)
        content += parser.feed("", True, answer)
        return [(c.name, json.loads(c.arguments)) for c in answer.calls], content
