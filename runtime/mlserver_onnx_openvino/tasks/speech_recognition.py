"""`speech_recognition`: an audio file in, what is said in it out. It is for Whisper."""

import contextlib
import difflib
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..config.hub.generation_config import read_generation_config
from ..config.hub.model_config import Config, read_config
from ..config.hub.whisper import LANGUAGES, Speech, language_code, read_whisper
from ..config.settings import Count, Options
from ..core.errors import InvalidRequest, LoadError
from ..core.long_texts import MAX_CHARACTERS_PER_TOKEN
from ..core.messages import InferRequest, Reply
from ..core.parameters import Parameters
from ..core.resources import memory_limit
from ..core.tensors import Array, Tensors, TensorSpec
from ..generation.layout import CacheLayout, FeatureInput
from .agreement import Measure, as_matches
from .base import MultiStepTask, TaskModel
from .requests import TranscriptionRequest
from .samples import filled, sample_audio
from .speech.decoding import DecodeOptions, Whisper
from .speech.features import FeatureExtractor
from .speech.rules import SpeechTokens
from .speech.transcriber import WINDOWS_AT_ONCE, Transcriber
from .speech.transcript import Transcripts
from .speech.voice_activity import RATE, VoiceDetector
from .steps import Steps

_MAX_FILES = 64
# The vocabulary of a model that knows only English is one token shorter.
_MULTILINGUAL_SIZE = 51865
# By default, the caches may take a quarter of the container's memory.
_MEMORY_DIVISOR = 4
_DEFAULT_POSITIONS = 448
_Job = Literal["transcribe", "translate"]


class _Options(Options):
    language: str | None = None
    max_seconds: Annotated[float, Field(gt=0)] = 7200
    max_cache_bytes: Count | None = None


class _Parameters(Parameters):
    language: Annotated[str, Field(max_length=64)] | None = None
    prompt: str = ""
    task: _Job | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] = 0


def _same_words(expected: Tensors, actual: Tensors) -> Array:
    """Compares words without case or punctuation.

    In Chinese or Japanese, each character is one.
    """
    a, b = (
        re.findall(
            r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+",
            b" ".join(x["text_output"]).decode().lower(),
        )
        for x in (expected, actual)
    )
    blocks = difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    return as_matches(sum(block.size for block in blocks), len(a), len(b))


class SpeechRecognition(MultiStepTask):
    name = "speech_recognition"
    options_type = _Options
    parameters_type = _Parameters
    extra = "audio"
    example_file = "speech.wav"
    measure = Measure("same words", _same_words, takes_any_shapes=True)
    exports = {
        "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past"
    }
    inputs = (TensorSpec("audio", "BYTES", (-1,)),)
    outputs = (TensorSpec("text_output", "BYTES", (-1,)),)

    @staticmethod
    def describe_encoder(
        config: Config, folders: Sequence[Path]
    ) -> FeatureInput | None:
        if config.model_type != "whisper":
            return None
        # The encoder's convolutions halve the number of frames.
        frames = 2 * config.max_source_positions
        heads: tuple[tuple[int, int], ...] = ()
        # The task itself reports a broken file.
        with contextlib.suppress(LoadError):
            heads = read_whisper(folders)[1].alignment_heads
        return FeatureInput("input_features", (config.num_mel_bins, frames), heads)

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, Any]]]:
        return [(filled(cls.inputs, audio), {}) for audio in sample_audio()]

    def __init__(self, options: _Options, model: TaskModel) -> None:
        from ..config.hub.tokenizer import read_tokenizer
        from .speech.audio import AudioReader

        layout = model.generation.layout if model.generation else None
        if layout is None or layout.features is None:
            raise LoadError(
                f"{self.name} is for Whisper's encoder and decoders, in one folder"
            )
        self._open_audio = functools.partial(
            AudioReader, rate=RATE, max_seconds=options.max_seconds
        )
        config = read_config(model.folders)
        extractor_config, speech = read_whisper(model.folders)
        if extractor_config.sampling_rate != RATE:
            raise LoadError(
                f"preprocessor_config.json: expected a sampling_rate of {RATE}, "
                f"got {extractor_config.sampling_rate}"
            )
        vocabulary = read_tokenizer(model.folders, config).vocabulary
        tokens = _special_tokens(vocabulary.special_tokens, model, speech, layout)
        extractor = FeatureExtractor(extractor_config, layout.features.shape)
        positions = layout.positions or _DEFAULT_POSITIONS
        self._model = Whisper(
            tokens, vocabulary, extractor, layout, positions, config.median_filter_width
        )
        self._word_times_problem = None
        if not speech.alignment_heads:
            self._word_times_problem = (
                "its generation_config.json has no `alignment_heads`: add those of the "
                "Whisper that it was made from"
            )
        elif not layout.gives_attention:
            self._word_times_problem = (
                "its decoder lacks the heads that `alignment_heads` names, or has "
                "fused their attention: export it without optimisations"
            )
        self._detector = VoiceDetector()
        self.max_length = positions // 2 - 1
        # For each window, a request holds the samples that were buffered with it, its
        # features and their encoding.
        encoded = layout.encoded_length * math.prod(layout.source[0].shape)
        values = 2 * extractor.window + math.prod(layout.features.shape) + encoded
        self.bytes_per_request = 4 * values * WINDOWS_AT_ONCE
        self.cache_bytes = options.max_cache_bytes or memory_limit() // _MEMORY_DIVISOR
        window_bytes = layout.row_bytes(positions, layout.encoded_length)
        if window_bytes > self.cache_bytes:
            raise LoadError(
                f"pipeline.max_cache_bytes: expected at least {window_bytes}, which "
                f"one window takes, got {self.cache_bytes}"
            )
        forced = {token for _, token in speech.forced_decoder_ids}
        self._task = speech.task or _named(tokens.tasks, forced) or "transcribe"
        language = (
            options.language or speech.language or _named(tokens.languages, forced)
        )
        try:
            self._language = self._checked(language, self._task)
        except InvalidRequest as error:
            raise LoadError(error.message) from None

    def steps(self, request: InferRequest, parameters: _Parameters) -> Steps[Reply]:
        body = request.body if isinstance(request.body, TranscriptionRequest) else None
        files = [body.file] if body else list(request.inputs["audio"])
        if not 1 <= len(files) <= _MAX_FILES:
            raise InvalidRequest(
                f"input 'audio': expected 1 to {_MAX_FILES} files, got {len(files)}"
            )
        task = (body and body.task) or parameters.task or self._task
        has_word_times = bool(body and body.has_word_times)
        if has_word_times and self._word_times_problem:
            raise InvalidRequest(
                f"the model cannot time words, as {self._word_times_problem}"
            )
        language = self._checked(parameters.language or self._language, task)
        prompt = self._prompt(parameters.prompt)
        options = DecodeOptions(
            language, task, prompt, parameters.temperature, has_word_times
        )
        labels = [f"element {index} of input 'audio'" for index in range(len(files))]
        if body:
            labels = ["file"]
        # All files are checked before any is transcribed.
        readers = []
        for label, file in zip(labels, files, strict=True):
            with _errors_within(label):
                readers.append(self._open_audio(file))
                yield from readers[-1].check()
        transcripts = []
        for label in labels:
            audio = readers.pop(0)
            transcriber = Transcriber(self._model, self._detector, audio, options)
            with _errors_within(label):
                yield from transcriber.run(bool(body and body.is_streamed))
                if not transcriber.segments:
                    audio.refuse_other_tracks()
            transcripts.append(transcriber.transcript())
        return Transcripts(transcripts)

    def _checked(self, language: str | None, task: str) -> str | None:
        special = self._model.tokens
        if task not in (special.tasks or ["transcribe"]):
            raise InvalidRequest(f"the model knows only English, and cannot {task:.40}")
        if not language:
            return None if special.languages else "en"
        code = language_code(language)
        known = special.languages or ["en"]
        if code not in known:
            raise InvalidRequest(
                f"'language': expected one of {' '.join(sorted(known))}",
                f"got {language!r:.40}",
            )
        return code

    def _prompt(self, text: str) -> list[int]:
        """Returns the last tokens of the prompt, as OpenAI's API keeps only those."""
        max_tokens = self.max_length or 0
        ending = text.strip()[-max_tokens * MAX_CHARACTERS_PER_TOKEN :]
        if not ending:
            return []
        # Splitting the text like this keeps any special token in it from being read as
        # one.
        parts = re.split(r"(?<=<)(?=\|)", f" {ending}")
        ids = [token for part in self._model.vocabulary.encode(parts) for token in part]
        return ids[-max_tokens:]


@contextlib.contextmanager
def _errors_within(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise error.within(place) from None


def _named(tokens: Mapping[str, int], among: set[int | None]) -> str | None:
    return next((name for name, token in tokens.items() if token in among), None)


def _special_tokens(
    special: Mapping[int, str], model: TaskModel, speech: Speech, layout: CacheLayout
) -> SpeechTokens:
    ids = {text.strip("<|>"): n for n, text in special.items() if n < layout.vocabulary}
    config = read_generation_config(model.folders).within(layout.vocabulary)
    is_multilingual = speech.is_multilingual
    if is_multilingual is None:
        is_multilingual = layout.vocabulary >= _MULTILINGUAL_SIZE
    try:
        return SpeechTokens(
            ids["endoftext"],
            ids["startoftranscript"],
            ids["startofprev"],
            ids.get("nocaptions") or ids["nospeech"],
            ids["notimestamps"],
            {code: ids[code] for code in LANGUAGES if is_multilingual and code in ids},
            {
                task: ids[task]
                for task in ("transcribe", "translate")
                if is_multilingual
            },
            config.suppress_tokens,
            config.begin_suppress_tokens,
            speech.max_initial_timestamp_index,
        )
    except KeyError as error:
        raise LoadError(
            f"tokenizer.json is not Whisper's: it lacks the token <|{error.args[0]}|>"
        ) from None


TASK = SpeechRecognition
