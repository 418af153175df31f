"""Measures candidates against the original, and remembers the best."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...backends.base import Backend
from ...config.model_info import ModelInfo
from ...core.errors import LoadError, RequestError
from ...core.tensors import Tensors
from ..measure.choices import is_on_openvino
from ..measure.samples import SampleRequest
from ..measure.serving import Overrides, Verified, options_with
from ..measure.target import Target
from ..measure.timing import MIN_GAIN, Speed, Stopwatch
from .agreement import Agreement, judge
from .conversions import Conversion
from .data_split import DataSplit, answers
from .next_tokens import NextTokenJudge

# One candidate has to be ahead of another by this much to take its place.
_MIN_STEP = 1.05


@dataclass(frozen=True)
class Trial:
    """One conversion with one choice of settings. It has figures or a problem."""

    title: str
    conversion: Conversion | None = None
    settings: Overrides = Overrides()  # noqa: RUF009 (it is frozen)
    info: ModelInfo | None = None
    size: int | None = None
    speed: Speed | None = None
    agreement: Agreement | None = None
    problem: str | None = None

    @property
    def gain(self) -> float:
        return self.speed.gain if self.speed else 0.0


class Trials:
    """`candidates` has all that were tried, in order, and the first is the original."""

    def __init__(
        self,
        target: Target,
        original: Backend,
        split: DataSplit,
        stopwatch: Stopwatch,
        min_agreement: float,
        say: Callable[[str], None],
        next_tokens: NextTokenJudge | None,
    ) -> None:
        self._next_tokens = next_tokens
        self._target = target
        self._original = original
        self._split = split
        self._stopwatch = stopwatch
        self._min_agreement = min_agreement
        self._say = say
        self.candidates: list[Trial] = []

    @property
    def best(self) -> Trial:
        best = self.candidates[0]
        for each in self.candidates[1:]:
            if self.agrees(each) and each.gain > best.gain * _MIN_STEP:
                best = each
        return best

    def agrees(self, candidate: Trial) -> bool:
        agreement = candidate.agreement
        return agreement is not None and agreement.reaches(self._min_agreement)

    def is_better(self, candidate: Trial) -> bool:
        return self.agrees(candidate) and candidate.gain >= MIN_GAIN

    def note_problem(self, title: str, problem: object) -> None:
        self._say(f"{title}: {problem}")
        self.candidates.append(Trial(title, problem=str(problem)))

    async def run(
        self,
        conversion: Conversion,
        verified: Verified,
        choices: Sequence[Overrides],
        agreement: Agreement | None = None,
    ) -> list[Trial]:
        """Given an `agreement`, the choices are known not to change the answers."""
        trials = []
        for settings in choices:
            try:
                async with verified.opened(settings) as backend:
                    trials.append(
                        await self.measure(
                            conversion, verified, settings, backend, agreement
                        )
                    )
            except (LoadError, RequestError) as error:
                self.note_problem(conversion.name, error)
            else:
                self.candidates.append(trials[-1])
        return trials

    async def measure(
        self,
        conversion: Conversion,
        verified: Verified,
        settings: Overrides,
        backend: Backend,
        agreement: Agreement | None = None,
    ) -> Trial:
        info = backend.info
        split = self._split
        if _inputs(info) != _inputs(self._original.info):
            raise LoadError("it does not take every input that the original takes")
        title = f"{conversion.name}, {self._describe(settings, info)}"
        self._say(f"timing {title}")
        if agreement is None and self._next_tokens:
            agreement = await asyncio.to_thread(self._next_tokens.judge, verified)
        elif agreement is None:
            agreement = await self._judge(backend, split.judging, split.expected)
            if split.calibrating:
                # These say little of the mean, but one that is far off is a fault.
                seen = await self._judge(backend, split.calibrating, split.calibrated)
                agreement = replace(agreement, floor=min(agreement.floor, seen.floor))
        speed = await self._stopwatch.time(
            backend, self.best.gain if self.candidates else 0
        )
        self._say(f"  {speed.gain:.2f}x, {agreement.measure} {agreement.mean:.4f}")
        size = conversion.size
        return Trial(title, conversion, settings, info, size, speed, agreement)

    async def _judge(
        self,
        backend: Backend,
        samples: Sequence[SampleRequest],
        expected: Sequence[Tensors],
    ) -> Agreement:
        actual: Sequence[Tensors | RequestError] = expected
        if backend is not self._original:
            actual = await answers(backend, samples)
        return judge(self._original.info, samples, expected, actual)

    def _describe(self, settings: Overrides, info: ModelInfo) -> str:
        words = ["OpenVINO" if is_on_openvino(info) else "CPU provider"]
        noun = "instances" if info.instances > 1 else "instance"
        words.append(f"{info.instances} {noun}")
        if info.max_batch_size > 1:
            words.append(f"batches of {info.max_batch_size}")
        if "max_batch_tokens" in settings.extra:
            tokens = options_with(self._target, settings).max_batch_tokens
            words.append(f"batches of {tokens} tokens")
        return ", ".join(words)


def _inputs(info: ModelInfo) -> set[tuple[str, str, Sequence[int] | None]]:
    return {(s.name, s.datatype, s.shape) for s in info.graph_signature.all_inputs}
