"""From a model and its samples to a report and, if one is better, a new version."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...backends.base import Backend
from ...config.hub.model_config import read_config
from ...config.hub.piper import is_voice
from ...config.model_info import ModelKind
from ...conversion.request import WEIGHTS
from ...core.errors import LoadError
from ...engine.tuning import tune
from ...engine.workspace import Workspace
from ...tasks.base import MultiStepTask
from ...tasks.registry import generator_for
from ..measure.choices import provider_choices
from ..measure.samples import graph_inputs
from ..measure.serving import Overrides, Verified
from ..measure.synthetic import synthetic_requests
from ..measure.target import Target
from ..measure.timing import Stopwatch
from .conversions import Conversion, Converter
from .data_split import DataSplit, divide
from .next_tokens import NextTokenJudge, built_in_samples
from .report import OptimizeOptions, Report, make_report
from .sample_files import read_samples
from .search import Runs, Search
from .smaller_weights import BUILT_IN_TEXTS, DISAGREES, NO_GENERATOR, SmallerWeights
from .trials import Trial, Trials
from .version_folder import VersionFolder

_NO_SAMPLES = (
    "without --samples, INT8 is not tried, and the times and the agreement are those "
    "of made-up requests"
)
_BUILT_IN_AUDIO = "without --samples, it is judged on a few spoken sentences of our own"
# Writing and confirming the winner takes about as long as measuring the original did.
_RESERVE_FACTOR = 1.5


class Optimization:
    """`run` may be called once. `say` gets a line for each step, and each warning."""

    def __init__(
        self, target: Target, options: OptimizeOptions, say: Callable[[str], None]
    ) -> None:
        self._target = target
        self._options = options
        self._say = say
        self._output = VersionFolder(target, options.output)
        self._original = Conversion("as given", target.files)
        self._warnings: list[str] = []
        self._stack = contextlib.AsyncExitStack()

    async def run(self) -> Report:
        minutes = self._options.max_minutes
        try:
            async with self._stack, asyncio.timeout(minutes * 60):
                return await self._run(time.monotonic() + minutes * 60)
        except TimeoutError:
            raise LoadError(
                f"{minutes:g} minutes are too few to measure this model and write the "
                "result: raise --max-minutes"
            ) from None

    async def _run(self, deadline: float) -> Report:
        target = self._target
        options = self._options
        if options.weights and _reads_text(target):
            return await SmallerWeights(target, options, self._say).run()
        started = time.monotonic()
        for warning in self._output.warnings():
            self._warn(warning)
        self._say("verifying the model as given")
        verified = await self._verify_original()
        if is_voice(verified.plan.signature.input_names):
            raise LoadError(
                "a voice cannot be optimized: its speech is random, so nothing shows "
                "whether another version agrees with it"
            )
        backend = await self._stack.enter_async_context(verified.opened(Overrides()))
        split, runs = await self._prepare_samples(backend, verified)
        stopwatch = Stopwatch(backend, split.judging, options.concurrency)
        judge = await self._next_token_judge(verified, split)
        trials = Trials(
            target, backend, split, stopwatch, options.min_agreement, self._say, judge
        )
        trials.candidates.append(
            await trials.measure(self._original, verified, Overrides(), backend)
        )
        scratch = self._stack.enter_context(contextlib.closing(Workspace()))
        for_openvino = tune(target.source.options, 1, 0).accepts_drift
        converter = Converter(self._original, scratch.path, for_openvino)
        if options.weights:
            change = WEIGHTS[options.weights]
            self._say(f"making {change}")
            conversion = await converter.make(change, converter.request(change))
            return await self._finish(trials, split, Trial(change, conversion))
        search = Search(target, trials, converter, runs, self._stack, self._say)
        reserve = (time.monotonic() - started) * _RESERVE_FACTOR
        try:
            async with asyncio.timeout(deadline - reserve - time.monotonic()):
                await search.run(self._original, verified)
        except TimeoutError:
            self._warn("the time of --max-minutes ran out before all had been tried")
        return await self._finish(trials, split, trials.best)

    async def _verify_original(self) -> Verified:
        target = self._target
        shapes = self._options.shapes
        on_openvino = provider_choices(target)[0]
        verified = await Verified.make(target, target.files, on_openvino, shapes)
        self._stack.callback(verified.close)
        if verified.kind is ModelKind.GENERATOR and on_openvino != Overrides():
            # A generator is verified differently for each provider.
            verified = await Verified.make(target, target.files, Overrides(), shapes)
            self._stack.callback(verified.close)
        if self._options.weights and verified.kind is not ModelKind.GENERATOR:
            raise LoadError(NO_GENERATOR)
        return verified

    async def _next_token_judge(
        self, verified: Verified, split: DataSplit
    ) -> NextTokenJudge | None:
        task = verified.task() if verified.kind is ModelKind.GENERATOR else None
        if isinstance(task, MultiStepTask):
            # Our few sentences have too few words to count, so their tokens are judged.
            if self._options.samples:
                return None
            return await asyncio.to_thread(
                NextTokenJudge.against, verified, split.judging
            )
        if task is None:
            return None
        samples = split.judging if self._options.samples else built_in_samples()
        return await asyncio.to_thread(NextTokenJudge.against, verified, samples)

    async def _prepare_samples(
        self, backend: Backend, verified: Verified
    ) -> tuple[DataSplit, Runs]:
        target = self._target
        options = self._options
        plan = verified.plan
        if options.samples:
            types = replace(target.content_types, columns=target.source.options.columns)
            samples = read_samples(options.samples, backend.info, types)
            self._say(f"running {len(samples)} samples")
            split = await divide(samples, backend, self._warn)
        elif samples := await synthetic_requests(backend, plan, bool(options.shapes)):
            warning = (
                _BUILT_IN_AUDIO if "audio" in samples[0].inputs else BUILT_IN_TEXTS
            )
            self._warn(warning if verified.kind is ModelKind.GENERATOR else _NO_SAMPLES)
            split = await divide(samples, backend, lambda _: None, calibrates=False)
        else:
            raise LoadError("the model takes no made-up request: give it --samples")
        are_raw = all(sample.raw for sample in samples)
        calibrating = graph_inputs(backend, verified.task(), split.calibrating)
        calibration = calibrating if options.samples else None
        return split, Runs(calibration, are_raw, verified.kind)

    async def _finish(self, trials: Trials, split: DataSplit, best: Trial) -> Report:
        def report(winner: Trial | None) -> Report:
            counts = len(split.calibrating), len(split.judging)
            return make_report(
                self._target,
                self._options,
                counts,
                trials.candidates,
                winner,
                self._warnings,
            )

        is_asked_for = bool(self._options.weights)
        if not (best.conversion and (is_asked_for or trials.is_better(best))):
            return report(None)
        self._say(f"writing {self._output.path}, and measuring it there")
        with self._output.draft(best.conversion, best.settings) as draft:
            winner = await self._measure_again(trials, best, draft)
            if is_asked_for:
                trials.candidates.append(winner)
                if not trials.agrees(winner):
                    self._warn(DISAGREES)
            elif not trials.is_better(winner):
                assert winner.agreement
                self._warn(
                    f"{best.title} did not hold up when it was measured again: "
                    f"{winner.gain:.2f}x, agreement {winner.agreement.mean:.4f}"
                )
                return report(None)
            result = report(winner)
            self._output.publish(draft, result)
            return result

    async def _measure_again(self, trials: Trials, best: Trial, draft: Path) -> Trial:
        """Measures the written version, as the best of many figures is too good."""
        assert best.conversion
        files = self._output.files_in(draft)
        original = trials.candidates[0].info
        is_judged = not (original and original.kind is ModelKind.GENERATOR)
        verified = await Verified.make(
            self._target, files, best.settings, is_judged=is_judged
        )
        with contextlib.closing(verified):
            async with verified.opened(best.settings) as backend:
                conversion = replace(best.conversion, files=files)
                return await trials.measure(
                    conversion, verified, best.settings, backend
                )

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)
        self._say(f"warning: {warning}")


def _reads_text(target: Target) -> bool:
    """Returns whether the model's files describe a generator that takes no audio."""
    config = read_config(target.files.folders)
    _, features = generator_for(config, target.files.folders)
    return features is None and (config.is_decoder_only or bool(target.files.parts))
