"""OpenAI's `/audio/transcriptions` and `/audio/translations`."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from ...core.errors import InvalidRequest
from ...core.messages import InferResult, RequestBody
from ...tasks.requests import TranscriptionRequest
from ...tasks.speech.transcript import NewSegments, Transcripts
from ..codec import RestBody, server_sent_event
from ..forms import parse_form
from ..interface import ModelInterface
from ..json_body import dumps
from .base import Body, OpenAiCodec
from .subtitles import subtitles

_BOOLEANS = {"true": True, "false": False}
_TYPES = {"text": b"text/plain", "srt": b"text/plain", "vtt": b"text/vtt"}


class AudioBody(Body):
    withheld = ("task",)
    ignored = ("user",)

    file: bytes = Field(repr=False, description="an audio file")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field([])
    stream: bool = False


class TranscriptionCodec(OpenAiCodec[AudioBody]):
    tasks = ("speech_recognition",)
    body_type = AudioBody
    body_format = "multipart/form-data"
    summary = "The text of an audio file"
    example = {"response_format": "json"}
    job: ClassVar[str] = "transcribe"
    _has_text = False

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
                fields.setdefault(key, []).extend(filter(None, [value]))
            elif name in fields:
                raise InvalidRequest(f"field {name!r:.80} is given twice")
            else:
                fields[name] = value
        if stream := fields.get("stream"):
            fields["stream"] = _BOOLEANS.get(stream.lower(), stream)
        with contextlib.suppress(KeyError, TypeError, ValueError):
            fields["temperature"] = float(fields["temperature"])
        return fields

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        has_word_times = "word" in body.timestamp_granularities
        if has_word_times and body.response_format != "verbose_json":
            raise InvalidRequest(
                "the times of words need the response_format verbose_json"
            )
        if body.stream and body.response_format not in ("json", "text"):
            raise InvalidRequest("a stream needs the response_format json or text")
        return TranscriptionRequest(body.file, self.job, has_word_times, body.stream), 1

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        if self.is_stream:
            return b"".join(
                map(server_sent_event, map(dumps, self._events(result)))
            ), None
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
        if "word" in self._body.timestamp_granularities:
            reply["words"] = [
                {"word": text.strip(), "start": start, "end": end}
                for text, start, end in transcript.words
            ]
        return dumps(reply), None

    def _events(self, result: InferResult) -> Iterator[dict[str, str]]:
        if isinstance(result.reply, NewSegments):
            for segment in result.reply.segments:
                text = segment.text if self._has_text else segment.text.lstrip()
                self._has_text |= bool(text)
                yield {"type": "transcript.text.delta", "delta": text}
        else:
            assert isinstance(result.reply, Transcripts)
            yield {"type": "transcript.text.done", "text": result.reply.files[0].text}


class TranslationCodec(TranscriptionCodec):
    summary = "The text of an audio file, in English"
    job = "translate"
