"""For each task, the `inputs` and the reply that Hugging Face's Inference API has."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from ...config.model_info import TaskInfo
from ...core.errors import InvalidRequest
from ...core.messages import InferResult, RequestBody
from ...core.parameters import Parameters
from ...core.strings import encoded
from ...core.tensors import Tensors
from ...tasks.requests import EmbeddingRequest, RerankRequest, TranscriptionRequest
from ...tasks.speech.transcript import Transcripts
from ..audio_files import MEDIA_TYPES, AudioWriter
from ..openai.base import Texts


class Exchange(abc.ABC):
    """One request and its reply.

    The constructor takes its own keys out of `parameters`. The others are the task's.
    """

    # These keys are accepted with the value that asks for nothing.
    neutral: ClassVar[Mapping[str, Any]] = {}
    # The content type of a reply that is a file's bytes, and not JSON.
    reply_type: ClassVar[bytes | None] = None
    request: RequestBody | Tensors

    def __init__(self, task: TaskInfo, inputs: Any, parameters: dict[str, Any]) -> None:
        self._task = task
        self._is_batch = isinstance(inputs, list)
        for key, value in self.neutral.items():
            if parameters.get(key) == value:
                del parameters[key]
        self.request = self._read(inputs, parameters)

    @abc.abstractmethod
    def _read(
        self, inputs: Any, parameters: dict[str, Any]
    ) -> RequestBody | Tensors: ...

    @abc.abstractmethod
    def reply(self, result: InferResult) -> Any: ...

    def events(self, result: InferResult) -> list[Any]:
        """Returns the events for one part of a stream."""
        return [self.reply(result)]

    def _one_or_all(self, replies: Sequence[Any]) -> Any:
        return replies if self._is_batch else replies[0]


class _Texts(Parameters):
    inputs: Texts


class _Similarity(Parameters):
    source_sentence: str
    sentences: Texts


class _Question(Parameters):
    question: str
    context: str


class _Labels(Parameters):
    candidate_labels: Texts


def texts_of(inputs: Any) -> list[str]:
    if isinstance(inputs, bytes):
        raise InvalidRequest("the model takes text: expected JSON with `inputs`")
    return _Texts.parse({"inputs": inputs}).inputs


def _files_of(inputs: Any) -> Any:
    """A file is the whole body, or is in base64."""
    return encoded([inputs] if isinstance(inputs, bytes) else texts_of(inputs))


def _members_of(inputs: Any, keys: str) -> dict[str, Any]:
    if not isinstance(inputs, dict):
        raise InvalidRequest(f"parameter 'inputs': expected an object with {keys}")
    return inputs


def _rows(outputs: Tensors) -> list[dict[str, Any]]:
    """Turns outputs of equal length into an object for each row."""
    columns = [
        [each.decode() for each in values]
        if values.dtype.hasobject
        else values.tolist()
        for values in outputs.values()
    ]
    return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]


def _grouped(rows: list[dict[str, Any]], count: int) -> list[list[dict[str, Any]]]:
    """Groups results by the `index` of their input."""
    groups: list[list[dict[str, Any]]] = [[] for _ in range(count)]
    for row in rows:
        groups[row.pop("index")].append(row)
    return groups


def ranked_labels(outputs: Tensors) -> list[list[dict[str, Any]]]:
    return [
        _rows({"label": labels, "score": scores})
        for labels, scores in zip(outputs["label"], outputs["score"], strict=True)
    ]


class FeatureExtraction(Exchange):
    """It also answers `sentence_similarity`, with cosines."""

    neutral = {"truncation_direction": "right", "encoding_format": "float"}

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> RequestBody:
        self._compares = isinstance(inputs, dict)
        if not self._compares:
            return EmbeddingRequest(texts_of(inputs))
        texts = _Similarity.parse(inputs)
        parameters["normalize"] = True
        return EmbeddingRequest([texts.source_sentence, *texts.sentences])

    def reply(self, result: InferResult) -> Any:
        vectors = result.outputs["embedding"]
        if self._compares:
            return vectors[1:] @ vectors[0]
        return vectors if self._is_batch else vectors[0]


class SentenceRanking(Exchange):
    """A cross-encoder answers `sentence_similarity`."""

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> RequestBody:
        texts = _Similarity.parse(_members_of(inputs, "source_sentence and sentences"))
        return RerankRequest([texts.source_sentence], texts.sentences)

    def reply(self, result: InferResult) -> Any:
        return result.outputs["score"]


class TextClassification(Exchange):
    """With `candidate_labels`, it is a zero-shot classification."""

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> Tensors:
        tensors = {"text_input": encoded(texts_of(inputs))}
        self._is_zero_shot = self._task.name == "zero_shot_classification" and (
            "candidate_labels" in parameters
        )
        if self._is_zero_shot:
            labels = parameters.pop("candidate_labels")
            if isinstance(labels, str):
                labels = [label.strip() for label in labels.split(",")]
            checked = _Labels.parse({"candidate_labels": labels})
            tensors["candidate_labels"] = encoded(checked.candidate_labels)
        return tensors

    def reply(self, result: InferResult) -> Any:
        rows = ranked_labels(result.outputs)
        return self._one_or_all(rows) if self._is_zero_shot else rows


class TokenClassification(Exchange):
    neutral = {"ignore_labels": ["O"]}

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> Tensors:
        texts = texts_of(inputs)
        self._count = len(texts)
        is_grouped = parameters.get("aggregation_strategy") != "none"
        self._key = "entity_group" if is_grouped else "entity"
        return {"text_input": encoded(texts)}

    def reply(self, result: InferResult) -> Any:
        outputs = dict(result.outputs)
        outputs[self._key] = outputs.pop("label")
        return self._one_or_all(_grouped(_rows(outputs), self._count))


class QuestionAnswering(Exchange):
    neutral = {"top_k": 1, "align_to_words": True}

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> Tensors:
        texts = _Question.parse(_members_of(inputs, "question and context"))
        return {key: encoded([text]) for key, text in texts}

    def reply(self, result: InferResult) -> Any:
        return _rows(result.outputs)[0]


class _ImageExchange(Exchange):
    def _read(self, inputs: Any, parameters: dict[str, Any]) -> Tensors:
        files = _files_of(inputs)
        self._count = len(files)
        return {"image": files}


class ImageClassification(_ImageExchange):
    def reply(self, result: InferResult) -> Any:
        return self._one_or_all(ranked_labels(result.outputs))


class ImageFeatureExtraction(_ImageExchange):
    def reply(self, result: InferResult) -> Any:
        return self._one_or_all(list(result.outputs["embedding"]))


class ObjectDetection(_ImageExchange):
    def reply(self, result: InferResult) -> Any:
        # As in transformers' pipeline, the corners are cut to whole pixels.
        rows = _rows(result.outputs | {"box": result.outputs["box"].astype(np.int64)})
        for row in rows:
            row["box"] = dict(
                zip(("xmin", "ymin", "xmax", "ymax"), row["box"], strict=True)
            )
        return self._one_or_all(_grouped(rows, self._count))


class _Timestamps(Parameters):
    return_timestamps: bool | Literal["word"] = False


class SpeechRecognition(Exchange):
    def _read(self, inputs: Any, parameters: dict[str, Any]) -> RequestBody:
        self._timestamps = _Timestamps.parse(parameters).return_timestamps
        parameters.pop("return_timestamps", None)
        file, *others = _files_of(inputs)
        if others:
            raise InvalidRequest("parameter 'inputs': expected one file")
        return TranscriptionRequest(file, has_word_times=self._timestamps == "word")

    def reply(self, result: InferResult) -> Any:
        assert isinstance(result.reply, Transcripts)
        (transcript,) = result.reply.files
        reply: dict[str, Any] = {"text": transcript.text}
        if self._timestamps:
            parts = (
                transcript.words if self._timestamps == "word" else transcript.segments
            )
            reply["chunks"] = [
                {"text": part.text, "timestamp": [part.start, part.end]}
                for part in parts
            ]
        return reply


class TextToSpeech(Exchange):
    reply_type = MEDIA_TYPES["flac"]

    def _read(self, inputs: Any, parameters: dict[str, Any]) -> Tensors:
        return {"text_input": encoded(texts_of(inputs))}

    def reply(self, result: InferResult) -> bytes:
        writer = AudioWriter("flac")
        rate = result.outputs["sample_rate"].item()
        return writer.add(result.outputs["audio"], rate) + writer.finish()
