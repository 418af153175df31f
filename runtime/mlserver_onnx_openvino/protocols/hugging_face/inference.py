"""`POST /models/NAME`, which `huggingface_hub.InferenceClient` calls for every task."""

import codecs
from typing import Any

from pydantic import ConfigDict, Field

from ...core.errors import RequestError
from ...core.messages import InferRequest, InferResult, RequestBody
from ...core.tensors import Tensors
from ..codec import INLINE_BYTES, RestBody, server_sent_event
from ..interface import ModelInterface
from ..json_body import dumps, parse_object
from ..openai.base import Body, OpenAiCodec, check_finite, refuse_unsupported
from . import exchanges, generation
from .errors import error_body

_EXCHANGES: dict[str, type[exchanges.Exchange]] = {
    "text_embedding": exchanges.FeatureExtraction,
    "text_generation": generation.TextGeneration,
    "text_classification": exchanges.TextClassification,
    "token_classification": exchanges.TokenClassification,
    "text_to_text": generation.TextToText,
    "zero_shot_classification": exchanges.TextClassification,
    "rerank": exchanges.SentenceRanking,
    "question_answering": exchanges.QuestionAnswering,
    "image_classification": exchanges.ImageClassification,
    "image_embedding": exchanges.ImageFeatureExtraction,
    "object_detection": exchanges.ObjectDetection,
    "speech_recognition": exchanges.SpeechRecognition,
    "text_to_speech": exchanges.TextToSpeech,
}
# These parameters are objects that hold further ones.
_NESTED = ("generate_parameters", "generation_parameters", "generate_kwargs")


class InferenceBody(Body):
    """Any other key is a parameter too, as for an embedder."""

    model_config = ConfigDict(extra="allow")

    inputs: Any = Field(description="what the model's task takes")
    parameters: dict[str, Any] = Field({})
    # These are for Hugging Face's own cache and queue.
    options: dict[str, Any] = Field({})
    stream: bool = False


class InferenceCodec(OpenAiCodec[InferenceBody]):
    """The body is JSON, or a file's bytes. Its meaning depends on the model's task."""

    tasks = tuple(_EXCHANGES)
    body_type = InferenceBody
    summary = "The model's task, for JSON or for a file's bytes"
    example = {"inputs": "A cat sleeps."}

    @classmethod
    def task_keys(cls) -> frozenset[str]:  # type: ignore[override]
        return frozenset()

    def open(self, data: bytes) -> str:
        start = data[:1024].removeprefix(codecs.BOM_UTF8).lstrip()
        is_json = start.startswith(b"{") or not start
        self._body = InferenceBody.parse(
            parse_object(data) if is_json else {"inputs": data}
        )
        self._size = len(data)
        self.is_small = len(data) <= INLINE_BYTES
        self.is_stream = self._body.stream
        return ""

    def error_body(self, error: RequestError) -> bytes:
        return error_body(error)

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        task = model.info.task
        assert task and task.parameters is not None
        body = self._body
        given = (body.model_extra or {}) | body.parameters
        for key in _NESTED:
            if isinstance(given.get(key), dict):
                given |= given.pop(key)
        given["stream"] = body.stream or None
        parameters = {key: value for key, value in given.items() if value is not None}
        self._exchange = _EXCHANGES[task.name](task, body.inputs, parameters)
        refuse_unsupported(parameters.keys() - task.parameters)
        self.reply_type = self._exchange.reply_type
        self.encodes_inline = self.reply_type is None
        request = super().decode(model, deadline, inline)
        request.parameters = parameters
        return request

    def _read(self) -> tuple[RequestBody | Tensors, int]:
        inputs = self._body.inputs
        return self._exchange.request, len(inputs) if isinstance(inputs, list) else 1

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        check_finite(result.outputs)
        if self.reply_type:
            return self._exchange.reply(result), None
        if not self.is_stream:
            return dumps(self._exchange.reply(result)), None
        events = map(dumps, self._exchange.events(result))
        return b"".join(map(server_sent_event, events)), None
