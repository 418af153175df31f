"""`optimize --weights` for a model that reads text: a conversion and its agreement.

Nothing is timed, and the original is never loaded as a server would load it. So this
takes about as much memory as the converted model does.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...config.hub.model_config import read_config
from ...config.model_info import ModelKind
from ...conversion.request import WEIGHTS
from ...core.errors import LoadError
from ...core.progress import progress
from ...engine.sessions import RunFailure
from ...engine.tuning import tune
from ...engine.workspace import Workspace
from ...generation.export.unverified import unverified_decoder
from ..measure.samples import SampleRequest
from ..measure.serving import Overrides, Verified
from ..measure.target import Target
from .agreement import Agreement
from .conversions import Conversion, Converter
from .next_tokens import PROMPT_TOKENS, NextTokenJudge, built_in_samples
from .report import OptimizeOptions, Report, make_report
from .sample_files import read_samples
from .trials import Trial
from .version_folder import VersionFolder

NO_GENERATOR = (
    "--weights is for models that generate text. Leave it out, and give --samples to "
    "try INT8"
)
BUILT_IN_TEXTS = "without --samples, it is judged on a few English texts of our own"
DISAGREES = "it agrees less than --min-agreement asks for"


class SmallerWeights:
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

    async def run(self) -> Report:
        for warning in self._output.warnings():
            self._warn(warning)
        if not self._options.samples:
            self._warn(BUILT_IN_TEXTS)
        with contextlib.ExitStack() as stack:
            with contextlib.closing(Workspace()) as scratch:
                conversion = await self._convert(scratch.path)
                draft = stack.enter_context(self._output.draft(conversion, Overrides()))
            conversion = replace(conversion, files=self._output.files_in(draft))
            winner, judged = await self._measure(conversion)
            assert winner.agreement
            if not winner.agreement.reaches(self._options.min_agreement):
                self._warn(DISAGREES)
            report = make_report(
                self._target,
                self._options,
                (0, judged),
                [winner],
                winner,
                self._warnings,
            )
            self._output.publish(draft, report)
        return report

    async def _convert(self, scratch: Path) -> Conversion:
        assert self._options.weights
        change = WEIGHTS[self._options.weights]
        self._say(f"making {change}")
        for_openvino = tune(self._target.source.options, 1, 0).accepts_drift
        converter = Converter(self._original, scratch, for_openvino)
        return await converter.make(change, converter.request(change))

    async def _measure(self, conversion: Conversion) -> tuple[Trial, int]:
        """Returns the figures of the written version, and the number of samples."""
        self._say("verifying the result")
        verified = await Verified.make(self._target, conversion.files, Overrides())
        with contextlib.closing(verified):
            if verified.kind is not ModelKind.GENERATOR:
                raise LoadError(NO_GENERATOR)
            async with verified.opened(Overrides()) as backend:
                info = backend.info
            samples = built_in_samples()
            if path := self._options.samples:
                samples = read_samples(path, info, self._target.content_types)
            self._say("comparing it with the original")
            with progress("comparing it with the original"):
                agreement, judged = await asyncio.to_thread(
                    self._judge, verified, samples
                )
        trial = Trial(conversion.name, conversion, Overrides(), info, conversion.size)
        return replace(trial, agreement=agreement), judged

    def _judge(
        self, verified: Verified, samples: list[SampleRequest]
    ) -> tuple[Agreement, int]:
        task = verified.task()
        assert task
        files = self._target.files
        threads = verified.spec().tuning.threads
        try:
            with (
                contextlib.closing(Workspace()) as scratch,
                unverified_decoder(
                    self._original.graphs,
                    read_config(files.folders),
                    scratch.path,
                    threads,
                    PROMPT_TOKENS,
                ) as original,
            ):
                judge = NextTokenJudge(task, original, samples)
        except RunFailure as failure:
            raise LoadError(f"the original cannot be run: {failure}") from None
        if refused := judge.refused:
            self._warn(f"{len(refused)} sample(s) are left out, such as {refused[0]}")
        return judge.judge(verified), judge.sample_count

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)
        self._say(f"warning: {warning}")
