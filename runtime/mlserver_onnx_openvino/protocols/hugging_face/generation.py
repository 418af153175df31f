"""Text generation as text-generation-inference has it, summaries and translations."""

from typing import Any, Literal

from ...core.errors import InvalidRequest
from ...core.messages import InferResult, RequestBody
from ...core.parameters import Parameters
from ...core.strings import encoded
from ...core.tensors import Tensors
from ...generation.outputs import CompletionDelta, GenerationOutput
from ...generation.text.requests import CompletionRequest
from .exchanges import Exchange, texts_of

# `InferenceClient` sends the same request for all three, and reads only its own key.
_TEXT_KEYS = ("generated_text", "summary_text", "translation_text")


class _Grammar(Parameters):
    type: Literal["json", "regex"]
    value: Any


class _Options(Parameters):
    details: bool = False
    return_full_text: bool = False
    grammar: _Grammar | None = None
    truncate: int | None = None
    stream: bool = False


class TextGeneration(Exchange):
    neutral = {"truncation": "do_not_truncate", "top_n_tokens": 0}

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> RequestBody:
        options = _Options.parse(parameters)
        for key in _Options.model_fields:
            parameters.pop(key, None)
        if options.grammar:
            parameters["structured_outputs"] = {
                options.grammar.type: options.grammar.value
            }
        if options.truncate:
            parameters["truncate_prompt_tokens"] = options.truncate
        self._options = options
        self._prompts = texts_of(inputs)
        self._answer = CompletionDelta()
        has_tokens = options.details or options.stream
        return CompletionRequest(self._prompts, 0 if has_tokens else None)

    def reply(self, result: InferResult) -> Any:
        assert isinstance(result.reply, GenerationOutput)
        deltas = result.reply.all_deltas()
        choices = len(deltas) // len(self._prompts)
        keys = _TEXT_KEYS if self._task.has_encoder else _TEXT_KEYS[:1]
        replies: list[dict[str, Any]] = []
        for index, delta in enumerate(deltas):
            replies.append(dict.fromkeys(keys, self._text(delta, index // choices)))
            if self._options.details:
                tokens = {"prefill": [], "tokens": _tokens(delta)}
                replies[-1]["details"] = _details(delta) | tokens
        return replies

    def events(self, result: InferResult) -> list[Any]:
        """Each token is an event. The last of a part has the text that is new."""
        assert isinstance(result.reply, GenerationOutput) and result.generation
        if result.reply.count > 1:
            raise InvalidRequest("expected one prompt and one choice in a stream")
        (delta,) = result.reply.all_deltas()
        tokens = [token | {"text": ""} for token in _tokens(delta)]
        tokens[-1]["text"] = delta.text + (delta.stop_text or "")
        events: list[dict[str, Any]] = [
            {"index": index, "token": token, "generated_text": None, "details": None}
            for index, token in enumerate(tokens, len(self._answer.token_ids) + 1)
        ]
        self._answer.extend(delta)
        if delta.finish_reason:
            length = {"input_length": result.generation.prompt_tokens}
            events[-1]["generated_text"] = self._text(self._answer, 0)
            events[-1]["details"] = _details(self._answer) | length
        return events

    def _text(self, delta: CompletionDelta, prompt: int) -> str:
        """Unlike OpenAI's, this text ends with its stop sequence."""
        start = self._prompts[prompt] if self._options.return_full_text else ""
        return start + delta.text + (delta.stop_text or "")


class TextToText(Exchange):
    neutral = TextGeneration.neutral

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> Tensors:
        if "max_new_tokens" in parameters:
            parameters["max_tokens"] = parameters.pop("max_new_tokens")
        return {"text_input": encoded(texts_of(inputs))}

    def reply(self, result: InferResult) -> Any:
        texts = result.outputs["text_output"]
        return [dict.fromkeys(_TEXT_KEYS, text.decode()) for text in texts]


def _tokens(delta: CompletionDelta) -> list[dict[str, Any]]:
    tokens = [
        {
            "id": number,
            "text": entry.token.decode(errors="replace"),
            "logprob": entry.logprob,
            "special": False,
        }
        for number, entry in zip(delta.token_ids, delta.logprobs, strict=True)
    ]
    tokens[-1]["special"] = _reason(delta) == "eos_token"
    return tokens


def _reason(delta: CompletionDelta) -> str | None:
    if delta.finish_reason == "stop":
        return "stop_sequence" if delta.stop_text else "eos_token"
    return delta.finish_reason


def _details(delta: CompletionDelta) -> dict[str, Any]:
    return {"finish_reason": _reason(delta), "generated_tokens": len(delta.token_ids)}
