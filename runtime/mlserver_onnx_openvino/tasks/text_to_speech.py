"""`text_to_speech`: a text in, its speech out. It is for Piper's voices."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, Strict

from ..config.hub.piper import is_voice, read_voice, voice_inputs
from ..config.settings import Count, Options, no_boolean
from ..core.errors import InvalidRequest, LoadError, RequestError, TextTooLong
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec, listed
from .base import GraphTask, TaskModel
from .detection import ModelMetadata
from .voice.phonemes import Phonemizer

_START = "^"
_PADDING = "_"
_END = "$"
# This is about 20 seconds of speech. A run's memory grows with its length, so a
# longer sentence is cut after a clause, or else after a word.
_MAX_PHONEMES = 300
_BREAKS = (",;:.?!", " ")
_FULL_SCALE = 32767
# Piper takes a sentence that stays below this for silence.
_SILENCE = 1e-8


class _Options(Options):
    # This is OpenAI's limit too.
    max_characters: Count = 4096


class _Parameters(Parameters):
    voice: Annotated[str, Field(max_length=256)] | int | None = None
    # MLServer's gRPC messages have no parameter for a float, so it may come as text.
    speed: Annotated[
        float, Field(ge=0.25, le=4), Strict(False), BeforeValidator(no_boolean)
    ] = 1


class _Sentence(NamedTuple):
    ids: list[int]
    speaker: int
    speed: float


class TextToSpeech(GraphTask):
    name = "text_to_speech"
    options_type = _Options
    parameters_type = _Parameters
    extra = "audio"
    streams_items = True
    example = {"text_input": "A cat sleeps in the sun."}
    inputs = (TensorSpec("text_input", "BYTES", (1,)),)
    outputs = (
        TensorSpec("audio", "INT16", (-1,)),
        TensorSpec("sample_rate", "INT32", (1,)),
    )

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        return is_voice(metadata.graph.input_names)

    def __init__(self, options: _Options, model: TaskModel) -> None:
        self._graph = model.plan.signature
        if not is_voice(self._graph.input_names):
            raise LoadError(
                f"{self.name} is for Piper's voices, whose graphs take input, "
                "input_lengths and scales"
            )
        self._voice = read_voice(model.folders, model.file_name)
        if missing := {_START, _PADDING, _END} - self._voice.phoneme_id_map.keys():
            raise LoadError(f"its phoneme_id_map lacks {listed(sorted(missing))}")
        self._phonemizer = Phonemizer(self._voice)
        self._max_characters = options.max_characters

    def preprocess(
        self, request: InferRequest, parameters: _Parameters
    ) -> Iterator[_Sentence]:
        (text,) = decoded(request.inputs["text_input"], "text_input")
        if not text.strip():
            raise InvalidRequest("the text is empty")
        if len(text) > self._max_characters:
            raise TextTooLong(
                f"the text has {len(text)} characters, over the limit of "
                f"{self._max_characters} (the pipeline's `max_characters`)"
            )
        speaker = self._speaker(parameters.voice)
        table = self._voice.phoneme_id_map
        # As in Piper, a phoneme that the voice does not know is left out.
        sentences = [
            [phoneme for phoneme in sentence if phoneme in table]
            for sentence in self._phonemizer.sentences(text)
        ]
        if not any(p.isalnum() for sentence in sentences for p in sentence):
            raise InvalidRequest("the text has nothing that this voice can speak")
        limit = round(_MAX_PHONEMES * min(parameters.speed, 1))
        for sentence in sentences:
            for piece in _pieces(sentence, limit):
                ids = [
                    n for p in (_START, *piece) for n in (*table[p], *table[_PADDING])
                ]
                yield _Sentence(ids + table[_END], speaker, parameters.speed)

    def _speaker(self, name: str | int | None) -> int:
        voice = self._voice
        if voice.num_speakers <= 1:
            return 0
        if name is None:
            return voice.default_speaker_id
        speakers = {str(n): n for n in range(voice.num_speakers)} | voice.speaker_id_map
        if str(name) not in speakers:
            raise InvalidRequest(
                f"parameter 'voice': expected a number below {voice.num_speakers}, or "
                f"one of {listed(voice.speaker_id_map)}",
                f"got {name!r:.40}",
            )
        return speakers[str(name)]

    def collate(self, items: Sequence[_Sentence]) -> Tensors:
        ((ids, speaker, speed),) = items
        usual = self._voice.inference
        scales = (usual.noise_scale, usual.length_scale / speed, usual.noise_w)
        return voice_inputs(self._graph, ids, scales, speaker)

    def split(self, outputs: Tensors, items: Sequence[_Sentence]) -> list[Array]:
        """As in Piper, each sentence is made as loud as it can be."""
        samples = outputs[self._graph.outputs[0].name].ravel().astype(np.float32)
        peak = np.abs(samples).max(initial=0)
        if not np.isfinite(peak):
            raise RequestError("the voice gave NaN or infinity")
        gain = _FULL_SCALE / peak if peak >= _SILENCE else 0
        return [(samples * gain).astype(np.int16)]

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        rate = np.array([self._voice.audio.sample_rate], np.int32)
        return {"audio": np.concatenate(results), "sample_rate": rate}


def _pieces(phonemes: list[str], limit: int) -> Iterator[list[str]]:
    while len(phonemes) > limit:
        places = range(limit, limit // 2, -1)
        ends = (at for signs in _BREAKS for at in places if phonemes[at - 1] in signs)
        end = next(ends, limit)
        yield phonemes[:end]
        phonemes = phonemes[end:]
    if phonemes:
        yield phonemes


TASK = TextToSpeech
