"""Takes one sound through Whisper, a window at a time."""

import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ...core.tensors import Array
from ...generation.decoder import Features, Prompt
from ...generation.detokenizer import Detokenizer
from ...generation.layout import CacheLayout
from ...generation.logits_processors import Sampling
from ...generation.sequence import SequenceSpec
from ...generation.speech_rules import SpeechRules, SpeechTokens
from .listening import Listener

if TYPE_CHECKING:
    from ...config.hub.tokenizer import Vocabulary
    from .sounds import Sound

# A window ends at the quietest moment of its last quarter.
_EARLIEST_CUT = 0.75
# Timestamps may be this far off, so a pause is looked for around each.
_TIME_ERROR_SECONDS = 0.75
# Most are early by no more than this, which is too short for a word.
_USUAL_TIME_ERROR_SECONDS = 0.15
# A text that ends this long before its window does may have left something out.
_UNHEARD_SECONDS = 3
# As in OpenAI's decoder, a window holds no speech if the model says so with more than
# the first, and is less sure of its text than the second.
_NO_SPEECH, _LEAST_LOGPROB = 0.6, -1.0
# In a hiss, it is often sure of a word or two. So there, this much doubt is enough.
_NO_SPEECH_IF_STEADY = 0.15
# A text that compresses better than this goes in circles, and is sampled instead.
_MOST_COMPRESSION, _TEMPERATURES = 2.4, (0.2, 0.4, 0.6, 0.8, 1.0)


class Whisper(NamedTuple):
    """What all requests to one model share."""

    tokens: SpeechTokens
    vocabulary: "Vocabulary"
    listener: Listener
    layout: CacheLayout
    # The most tokens that the decoder reads.
    positions: int


@dataclass(frozen=True)
class Wanted:
    # None has it found.
    language: str | None
    task: str
    prompt: Sequence[int]
    temperature: float
    has_times: bool


@dataclass(frozen=True)
class Segment:
    """As in OpenAI's `verbose_json`. The times are seconds."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class _Decoded(NamedTuple):
    """One window's result. `whole` spans all of it, and has its tokens."""

    whole: Segment
    language: str
    has_ended: bool


class Transcriber:
    """Drive `run` as a `RoundsTask`'s rounds. Then `segments` has the result.

    Windows are cut where the sound pauses, so that no word lies in two. Where the
    model has left the end of one out, it is cut again near the last timestamp.
    """

    def __init__(self, model: Whisper, sound: "Sound", wanted: Wanted) -> None:
        self._model, self._sound, self._wanted = model, sound, wanted
        self._listener, self._rate = model.listener, model.listener.rate
        self.language = wanted.language
        self.segments: list[Segment] = []

    @property
    def seconds(self) -> float:
        return self._sound.position / self._rate

    def run(self) -> Generator[SequenceSpec, list[int], None]:
        listener, size = self._listener, self._listener.window
        while len(samples := self._sound.peek(size + 1)):
            if has_more := len(samples) > size:
                samples = samples[
                    : listener.pause(samples, int(size * _EARLIEST_CUT), size)
                ]
            heard = len(samples)
            if not listener.is_silent(samples):
                heard = yield from self._window(samples, has_more)
            self._sound.skip(heard)

    def _window(
        self, samples: Array, has_more: bool, may_repeat: bool = True
    ) -> Generator[SequenceSpec, list[int], int]:
        """Returns how many of the samples are done with."""
        model, wanted = self._model, self._wanted
        features = Features(
            self._listener.features(samples), model.layout.encoded_length
        )
        language = self.language
        is_steady = self._listener.is_steady(samples)
        if is_steady or (wanted.prompt and not language):
            # The first token tells the language, which the prompt's own must not sway.
            spec, rules = self._spec(features, (), self._head(language, True))
            made = yield replace(spec, sampling=replace(spec.sampling, max_tokens=1))
            if is_steady and rules.no_speech > _NO_SPEECH_IF_STEADY:
                return len(samples)
            language = self._language_of(made)
        has_times = wanted.has_times or has_more or bool(self._sound.position)
        found = yield from self._decode(
            features, language, has_times, wanted.temperature
        )
        whole = found.whole
        if whole.no_speech_prob > _NO_SPEECH and whole.avg_logprob < _LEAST_LOGPROB:
            return len(samples)
        if not (found.has_ended or has_times):
            # Timestamps tell where a text that has run out of positions goes on.
            found = yield from self._decode(
                features, found.language, True, wanted.temperature
            )
        for temperature in (t for t in _TEMPERATURES if t > wanted.temperature):
            if found.has_ended or found.whole.compression_ratio <= _MOST_COMPRESSION:
                break
            found = yield from self._decode(features, found.language, True, temperature)
        self.language = found.language
        segments, heard, is_clean = self._cut(found, samples, has_more)
        if may_repeat and not is_clean:
            # Only a text of just these samples is sure to end where they do.
            return (yield from self._window(samples[:heard], True, may_repeat=False))
        self.segments += segments
        return heard

    def _cut(
        self, found: _Decoded, samples: Array, has_more: bool
    ) -> tuple[list[Segment], int, bool]:
        """The window's segments, how many samples they cover, and whether nothing is
        said between the end of the one and of the other."""
        zero, rate = self._model.tokens.no_times + 1, self._rate
        step = self._listener.window / self._model.layout.encoded_length / rate
        length, closed, tokens = (
            len(samples) / rate,
            list[tuple[float, float, list[int]]](),
            found.whole.tokens,
        )
        start, words = 0.0, list[int]()
        for token in tokens:
            if token >= zero:
                time = min((token - zero) * step, length)
                closed += [(start, time, words)] * bool(words)
                start, words = time, []
            elif token < self._model.tokens.end:
                words.append(token)
        # Two timestamps at the end announce a segment that the model has left out.
        is_unfinished = not found.has_ended or min(tokens[-2:], default=0) >= zero
        heard, is_clean, segments = len(samples), True, []
        least: float = 2 * _TIME_ERROR_SECONDS if is_unfinished else _UNHEARD_SECONDS
        if has_more and not self._listener.pauses_at(samples, heard):
            # The model tends to leave out words that the window's end breaks off.
            least = 2 * _USUAL_TIME_ERROR_SECONDS
        left = length - closed[-1][1] if closed else 0
        goes_on = left > least and (is_unfinished or (has_more and not words))
        if goes_on and closed[-1][1] > _TIME_ERROR_SECONDS:
            heard, is_clean = self._cut_near(round(closed[-1][1] * rate), samples)
        elif words:
            closed.append((start, length, words))
        for start, end, words in closed:
            times = (self.seconds + min(time, heard / rate) for time in (start, end))
            start, end = (round(time, 2) for time in times)
            text = self._model.vocabulary.decode(words)
            segments.append(
                replace(found.whole, start=start, end=end, text=text, tokens=words)
            )
        return segments, heard, is_clean

    def _cut_near(self, at: int, samples: Array) -> tuple[int, bool]:
        """A pause is a better place than a timestamp, but fast speech has none."""
        listener = self._listener
        most, usual = (
            round(seconds * self._rate)
            for seconds in (_TIME_ERROR_SECONDS, _USUAL_TIME_ERROR_SECONDS)
        )
        cut = listener.pause(samples, at - most, at + most)
        if not listener.pauses_at(samples, cut):
            return listener.pause(samples, at - usual, at + usual), True
        return cut, listener.is_quiet(samples, min(cut, at + usual), max(at, cut))

    def _head(self, language: str | None, has_times: bool) -> list[list[int]]:
        own, head = self._model.tokens, []
        if own.languages:
            ids = (
                [own.languages[language]] if language else list(own.languages.values())
            )
            head += [ids, [own.tasks[self._wanted.task]]]
        return head + [[own.no_times]] * (not has_times)

    def _language_of(self, made: Sequence[int]) -> str:
        languages = self._model.tokens.languages.items()
        return next((code for code, token in languages if token == made[0]), "en")

    def _decode(
        self,
        features: Features,
        language: str | None,
        has_times: bool,
        temperature: float,
    ) -> Generator[SequenceSpec, list[int], _Decoded]:
        own, head = self._model.tokens, self._head(language, has_times)
        spec, rules = self._spec(features, self._wanted.prompt, head, temperature)
        made = yield spec
        body = made[len(head) :]
        tokens = [token for token in body if token != own.end]
        text = self._model.vocabulary.decode(
            [t for t in tokens if t < own.end]
        ).encode()
        whole = Segment(
            round(self.seconds * 100),
            0,
            0,
            "",
            tokens,
            temperature,
            rules.mean_logprob(body),
            len(text) / len(zlib.compress(text)),
            rules.no_speech,
        )
        return _Decoded(whole, self._language_of(made), made[-1] == own.end)

    def _spec(
        self,
        features: Features,
        prompt: Sequence[int],
        head: list[list[int]],
        temperature: float = 0.0,
    ) -> tuple[SequenceSpec, SpeechRules]:
        own, vocabulary = self._model.tokens, self._model.vocabulary
        start = [*[own.previous] * bool(prompt), *prompt, own.start]
        rules = SpeechRules(own, head, len(start))
        sampling = Sampling(
            self._model.positions - len(start),
            end_tokens=(own.end,),
            temperature=temperature,
            seed=0,
            constraint=lambda *_: rules,
        )
        # The text is decoded by segments, afterwards.
        text = Detokenizer(lambda _: "")
        return SequenceSpec(
            Prompt(features, start), sampling, text, vocabulary.bytes_of
        ), rules
