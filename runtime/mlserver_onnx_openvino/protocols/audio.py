"""OpenAI's `/audio/transcriptions` and `/audio/translations`."""

import contextlib
import html
import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from ..core.errors import InvalidRequest
from ..core.messages import InferResult
from ..core.requests import RequestBody, TranscriptionRequest
from .codec import ModelInterface
from .forms import parse_form
from .openai import Body, OpenAiCodec
from .rest_codec import RestBody
from .v2_rest import dumps

_WHOLE = ("text_output", "language", "duration")
_TYPES = {"text": b"text/plain", "srt": b"text/plain", "vtt": b"text/vtt"}


class AudioBody(Body):
    passed_on = ("language", "prompt", "temperature")
    ignored = ("user",)

    file: bytes = Field(repr=False, description="a sound file")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([])
    stream: Literal["false"] = "false"


class TranscriptionCodec(OpenAiCodec[AudioBody]):
    tasks = ("speech_recognition",)
    body_type = AudioBody
    body_format = "multipart/form-data"
    job: ClassVar[str] = "transcribe"

    def _parse(self, data: bytes) -> dict[str, Any]:
        """All of a form's values are text. An empty one counts as left out."""
        given: dict[str, Any] = {}
        for name, content in parse_form(data, self.content_type):
            try:
                value = content if name == "file" else content.decode() or None
            except UnicodeError:
                raise InvalidRequest(
                    f"field {name!r:.80}: expected UTF-8 text"
                ) from None
            if (key := name.removesuffix("[]")) == "timestamp_granularities":
                given.setdefault(key, []).append(value)
            elif name in given:
                raise InvalidRequest(f"field {name!r:.80} is given twice")
            else:
                given[name] = value
        if given.get("stream"):
            given["stream"] = given["stream"].lower()
        with contextlib.suppress(KeyError, TypeError, ValueError):
            given["temperature"] = float(given["temperature"])
        return given

    def _read(self) -> tuple[RequestBody, int]:
        return TranscriptionRequest(self._body.file, self.job), 1

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        form = self._body.response_format
        outputs = result.outputs
        text, language, duration = (outputs[name].item() for name in _WHOLE)
        fields = {k: v.tolist() for k, v in outputs.items() if k not in _WHOLE}
        segments = [
            {"id": number, **dict(zip(fields, row, strict=True))}
            for number, row in enumerate(zip(*fields.values(), strict=True))
        ]
        if form in _TYPES:
            self.reply_type = _TYPES[form] + b"; charset=utf-8"
            is_plain = form == "text"
            return text + b"\n" if is_plain else "".join(
                cues(segments, form)
            ).encode(), None
        reply = {"text": text.decode()}
        if form == "verbose_json":
            reply |= {
                "task": self.job,
                "language": language,
                "duration": duration,
                "segments": segments,
            }
        return dumps(reply), None


class TranslationCodec(TranscriptionCodec):
    job = "translate"


def cues(segments: list[dict[str, Any]], form: str) -> Iterator[str]:
    """No text can end its cue, start another, or be taken for markup."""
    is_vtt = form == "vtt"
    yield "WEBVTT\n\n" * is_vtt
    said = (segment for segment in segments if segment["text"].strip())
    for number, segment in enumerate(said, 1):
        start, end = (
            _clock(segment[key], ".,"[not is_vtt]) for key in ("start", "end")
        )
        text = " ".join(segment["text"].split())
        text = html.escape(text, quote=False) if is_vtt else re.sub("-+>", "->", text)
        yield f"{number}\n" * (not is_vtt) + f"{start} --> {end}\n{text}\n\n"


def _clock(seconds: float, point: str) -> str:
    minutes, thousandths = divmod(round(seconds * 1000), 60_000)
    whole, rest = divmod(thousandths, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{rest:03}"
