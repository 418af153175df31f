"""OpenAI's `/audio/transcriptions` and `/audio/translations`."""

import contextlib
from typing import Any, ClassVar, Literal

from pydantic import Field

from ...core.errors import InvalidRequest
from ...core.messages import InferResult, RequestBody
from ...tasks.requests import TranscriptionRequest
from ...tasks.speech.transcript import Transcripts
from ..codec import RestBody
from ..forms import parse_form
from ..interface import ModelInterface
from ..json_body import dumps
from .base import Body, OpenAiCodec
from .subtitles import subtitles

_TYPES = {"text": b"text/plain", "srt": b"text/plain", "vtt": b"text/vtt"}


class AudioBody(Body):
    withheld = ("task",)
    ignored = ("user",)

    file: bytes = Field(repr=False, description="an audio file")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([])
    stream: Literal["false"] = "false"

    @property
    def is_stream(self) -> bool:
        return False


class TranscriptionCodec(OpenAiCodec[AudioBody]):
    tasks = ("speech_recognition",)
    body_type = AudioBody
    body_format = "multipart/form-data"
    summary = "The text of an audio file"
    example = {"response_format": "json"}
    job: ClassVar[str] = "transcribe"

    def _parse(self, data: bytes) -> dict[str, Any]:
        """Parses the form, whose values are all text.

        An empty value counts as absent.
        """
        fields: dict[str, Any] = {}
        for name, content in parse_form(data, self.content_type):
            try:
                value = content if name == "file" else content.decode() or None
            except UnicodeError:
                raise InvalidRequest(
                    f"field {name!r:.80}: expected UTF-8 text"
                ) from None
            if (key := name.removesuffix("[]")) == "timestamp_granularities":
                fields.setdefault(key, []).append(value)
            elif name in fields:
                raise InvalidRequest(f"field {name!r:.80} is given twice")
            else:
                fields[name] = value
        if fields.get("stream"):
            fields["stream"] = fields["stream"].lower()
        with contextlib.suppress(KeyError, TypeError, ValueError):
            fields["temperature"] = float(fields["temperature"])
        return fields

    def _read(self) -> tuple[RequestBody, int]:
        return TranscriptionRequest(self._body.file, self.job), 1

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert isinstance(result.reply, Transcripts)
        (transcript,) = result.reply.files
        response_format = self._body.response_format
        if response_format in _TYPES:
            self.reply_type = _TYPES[response_format] + b"; charset=utf-8"
        if response_format == "text":
            return f"{transcript.text}\n".encode(), None
        if response_format in ("srt", "vtt"):
            return subtitles(transcript.segments, response_format).encode(), None
        reply: dict[str, Any] = {"text": transcript.text}
        if response_format == "verbose_json":
            reply["task"] = self.job
            reply["language"] = transcript.language
            reply["duration"] = transcript.seconds
            reply["segments"] = [
                {"id": number, **vars(segment)}
                for number, segment in enumerate(transcript.segments)
            ]
        return dumps(reply), None


class TranslationCodec(TranscriptionCodec):
    summary = "The text of an audio file, in English"
    job = "translate"
