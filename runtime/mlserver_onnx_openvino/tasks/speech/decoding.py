"""Has Whisper decode one window of audio, by the rules of OpenAI's decoder."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ...core.tensors import Array
from ...generation.decoder import Features, Prompt
from ...generation.layout import CacheLayout
from ...generation.sampling_params import SamplingParams
from ...generation.spec import SequenceSpec
from ..steps import Chain
from .alignment import token_frames
from .features import FeatureExtractor
from .rules import SpeechRules, SpeechTokens
from .voice_activity import Span

if TYPE_CHECKING:
    from ...config.hub.tokenizer import Vocabulary

# A text that compresses better than this repeats itself, and is sampled instead.
_MAX_COMPRESSION = 2.4
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


class Whisper(NamedTuple):
    """What all requests to one model share."""

    tokens: SpeechTokens
    vocabulary: "Vocabulary"
    extractor: FeatureExtractor
    layout: CacheLayout
    # The most tokens that the decoder reads.
    positions: int
    # The width of the median filter over the cross-attention.
    filter_width: int


@dataclass(frozen=True)
class DecodeOptions:
    # With None, the model detects the language.
    language: str | None
    task: str
    prompt: Sequence[int]
    temperature: float
    has_word_times: bool = False


class Phrase(NamedTuple):
    """The tokens between two timestamps, and the samples of the window between them."""

    span: Span
    tokens: list[int]
    # This is false if the text ended before the second timestamp.
    is_closed: bool
    # The samples of each token, if the times of words were asked for.
    token_spans: list[Span]


@dataclass(frozen=True)
class DecodedWindow:
    phrases: list[Phrase]
    language: str
    # This is false if the model announced another phrase, or ran out of positions.
    is_finished: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class WindowDecoder:
    """Its methods yield sequences for the engine, and are sent the tokens of each."""

    def __init__(self, model: Whisper, samples: Array) -> None:
        self._model = model
        self._length = len(samples)
        self._samples_per_frame = model.extractor.window // model.layout.encoded_length
        values = model.extractor.features(samples)
        self._features = Features(values, model.layout.encoded_length)

    def probe(self) -> Chain[tuple[str, float]]:
        """Returns the language, and the probability that nobody speaks."""
        spec, rules = self._sequence((), self._head(None, "transcribe"), 0)
        tokens = yield replace(spec, sampling=replace(spec.sampling, max_tokens=1))
        return self._language_of(tokens[0]), rules.no_speech

    def decode(self, options: DecodeOptions) -> Chain[DecodedWindow]:
        language = options.language
        if options.prompt and not language:
            # The language of the prompt must not sway that of the audio.
            language, _ = yield from self.probe()
        higher = [t for t in _FALLBACK_TEMPERATURES if t > options.temperature]
        for temperature in (options.temperature, *higher):
            head = self._head(language, options.task)
            spec, rules = self._sequence(options.prompt, head, temperature)
            tokens = yield spec
            language = self._language_of(tokens[0])
            body = tokens[len(head) :]
            window = self._read(body, language, temperature, rules)
            has_ended = tokens[-1] == self._model.tokens.end
            if has_ended or window.compression_ratio <= _MAX_COMPRESSION:
                break
        if options.has_word_times and window.phrases:
            start = [*spec.prompt.tokens, *tokens[: len(head)]]
            spans = yield from self._align(start, body)
            window = replace(window, phrases=self._phrases(body, spans))
        return window

    def _align(self, start: list[int], body: list[int]) -> Chain[list[Span]]:
        """Has the model read its own text once more. Returns each token's samples."""
        attention: list[Array] = []
        # The last token was never read.
        prompt = Prompt(self._features, [*start, *body[:-1]], attention.append)
        yield SequenceSpec(prompt, SamplingParams(1))
        frames = max(self._length // self._samples_per_frame, 1)
        heard = attention[0][:, len(start) :, :frames]
        ends = token_frames(heard, self._model.filter_width) * self._samples_per_frame
        times = [0, *ends.tolist(), int(ends[-1])]
        return list(map(Span, times, times[1:]))

    def _head(self, language: str | None, task: str) -> list[list[int]]:
        """The tokens that may stand for the language and for the task."""
        special = self._model.tokens
        if not special.languages:
            return []
        codes = [language] if language else special.languages
        languages = [special.languages[code] for code in codes]
        return [languages, [special.tasks[task]]]

    def _language_of(self, token: int) -> str:
        languages = self._model.tokens.languages.items()
        return next(
            (code for code, language_token in languages if language_token == token),
            "en",
        )

    def _sequence(
        self, prompt: Sequence[int], head: list[list[int]], temperature: float
    ) -> tuple[SequenceSpec, SpeechRules]:
        special = self._model.tokens
        start = [special.previous, *prompt] if prompt else []
        start.append(special.start)
        rules = SpeechRules(special, head, len(start))
        sampling = SamplingParams(
            self._model.positions - len(start),
            end_tokens=(special.end,),
            temperature=temperature,
            seed=0,
            extra_processors=(lambda *_: rules,),
        )
        return SequenceSpec(Prompt(self._features, start), sampling), rules

    def _read(
        self, tokens: list[int], language: str, temperature: float, rules: SpeechRules
    ) -> DecodedWindow:
        special = self._model.tokens
        text_tokens = [token for token in tokens if token < special.end]
        text = self._model.vocabulary.decode(text_tokens).encode()
        announces_more = len(tokens) > 2 and min(tokens[-3:-1]) > special.no_times
        return DecodedWindow(
            self._phrases(tokens),
            language,
            is_finished=tokens[-1:] == [special.end] and not announces_more,
            temperature=temperature,
            avg_logprob=rules.mean_logprob(tokens),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=rules.no_speech,
        )

    def _phrases(self, tokens: list[int], spans: Sequence[Span] = ()) -> list[Phrase]:
        special = self._model.tokens
        first_timestamp = special.no_times + 1
        phrases = []
        start = 0
        text: list[int] = []
        text_spans: list[Span] = []
        for index, token in enumerate(tokens):
            if token < special.end:
                text.append(token)
                text_spans += spans[index : index + 1]
            elif token >= first_timestamp:
                time = (token - first_timestamp) * self._samples_per_frame
                time = min(time, self._length)
                if text:
                    phrases.append(Phrase(Span(start, time), text, True, text_spans))
                start = time
                text = []
                text_spans = []
        if text:
            phrases.append(Phrase(Span(start, self._length), text, False, text_spans))
        return phrases
