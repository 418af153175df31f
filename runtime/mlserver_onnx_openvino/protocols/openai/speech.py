"""OpenAI's `/audio/speech`."""

from typing import Any, Literal

from pydantic import Field

from np_gzip_core.streams import to_base64

from ...core.errors import InvalidRequest, RequestError
from ...core.messages import InferResult
from ...core.parameters import Parameters
from ...core.strings import encoded
from ...core.tensors import Tensors
from ..audio_files import MEDIA_TYPES, AudioFormat, AudioWriter
from ..codec import RestBody, server_sent_event
from ..interface import ModelInterface
from ..json_body import dumps
from .base import Body, OpenAiCodec


class _CustomVoice(Parameters):
    id: str


class SpeechBody(Body):
    ignored = ("user",)

    input: str
    voice: str | int | _CustomVoice | None = Field(
        None, description="a speaker's name or number"
    )
    instructions: str = ""
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"

    @property
    def is_stream(self) -> bool:
        return True


class SpeechCodec(OpenAiCodec[SpeechBody]):
    """The reply is always a stream: of the file's own bytes, or of events."""

    tasks = ("text_to_speech",)
    body_type = SpeechBody
    summary = "The speech of a text, as an audio file"
    example = {"input": "A cat sleeps in the sun."}
    encodes_inline = False
    _writer: AudioWriter | None = None

    def _own_parameters(self) -> dict[str, Any]:
        voice = self._body.voice
        return {"voice": voice.id if isinstance(voice, _CustomVoice) else voice}

    def _read(self) -> tuple[Tensors, int]:
        if self._body.instructions:
            raise InvalidRequest(
                "parameter 'instructions': a Piper voice cannot follow any"
            )
        if self._body.stream_format == "audio":
            self.reply_type = MEDIA_TYPES[self._body.response_format]
        return {"text_input": encoded([self._body.input])}, 1

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        self._writer = self._writer or AudioWriter(self._body.response_format)
        rate = result.outputs["sample_rate"].item()
        return self._framed(self._writer.add(result.outputs["audio"], rate)), None

    def closing_events(self) -> bytes:
        assert self._writer
        rest = self._framed(self._writer.finish())
        if self.reply_type:
            return rest
        # A voice has no tokens to count.
        usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
        done = {"type": "speech.audio.done", "usage": usage}
        return rest + server_sent_event(dumps(done))

    def error_event(self, error: RequestError) -> bytes | None:
        return None if self.reply_type else super().error_event(error)

    def _framed(self, data: bytes) -> bytes:
        if self.reply_type or not data:
            return data
        event = {"type": "speech.audio.delta", "audio": to_base64(data)}
        return server_sent_event(dumps(event))
