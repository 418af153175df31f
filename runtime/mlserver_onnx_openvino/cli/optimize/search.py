"""Decides the order in which conversions and settings are tried."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...config.model_info import ModelKind
from ...conversion.request import WEIGHTS, Change, ConvertRequest
from ...core.errors import LoadError
from ...core.tensors import Tensors
from ..measure.choices import (
    batch_choices,
    bf16_choice,
    instance_choices,
    provider_choices,
)
from ..measure.serving import Overrides, Verified
from ..measure.target import Target
from .conversions import Conversion, Converter
from .trials import Trial, Trials

# The shares of the layers that are left in float, one try after another.
_SPARED_SHARES = (0.1, 0.25, 0.5)


@dataclass(frozen=True)
class Runs:
    """The samples as inputs of the graph."""

    # None without samples of the user's own, which rules out INT8.
    calibrating: Sequence[Tensors] | None
    # The samples skip any pipeline.
    are_raw: bool
    kind: ModelKind


class Search:
    """Tries each conversion on each provider, and then other settings on the best.

    The likeliest gains come first, as time may run out. `stack` closes the conversions.
    """

    def __init__(
        self,
        target: Target,
        trials: Trials,
        converter: Converter,
        runs: Runs,
        stack: contextlib.AsyncExitStack,
        say: Callable[[str], None],
    ) -> None:
        self._target = target
        self._trials = trials
        self._converter = converter
        self._runs = runs
        self._stack = stack
        self._say = say
        self._providers = provider_choices(target, runs.kind)
        self._verified: dict[str, Verified] = {}
        self._sensitive: list[str] | None = None

    async def run(self, original: Conversion, verified: Verified) -> None:
        self._verified[original.name] = verified
        plan = verified.plan
        others = [each for each in self._usable(verified) if each != Overrides()]
        await self._trials.run(original, verified, others)
        if settings := bf16_choice(self._target, verified):
            await self._try_bf16(replace(original, name="bf16"), settings)
        if verified.kind is ModelKind.GENERATOR:
            for change in WEIGHTS.values():
                await self._try(change, self._converter.request(change))
        if (calibration := self._runs.calibrating) is not None:
            changes = [Change.DYNAMIC_INT8]
            if calibration:
                changes.append(Change.STATIC_INT8)
            has_tokens = "input_ids" in plan.signature.input_names
            for change in changes if has_tokens else reversed(changes):
                await self._try_int8(change, calibration)
        if verified.kind is not ModelKind.GENERATOR:
            await self._try(Change.FUSED, self._converter.request(Change.FUSED))
        await self._tune_best()

    async def _try_int8(self, change: Change, calibration: Sequence[Tensors]) -> None:
        is_static = change == Change.STATIC_INT8
        request = self._converter.request(change, calibration if is_static else ())
        trials = await self._try(change, request)
        for share in _SPARED_SHARES if calibration else ():
            fastest = max(trials, key=lambda each: each.gain, default=None)
            # Layers in float make it slower, so it must have a lead to spend.
            if fastest is None or fastest.gain <= self._trials.best.gain:
                return
            layers = await self._sensitive_layers(calibration)
            count = math.ceil(len(layers) * share)
            if len(request.spared) < count < len(layers):
                request = replace(request, spared=layers[:count])
                name = f"{change} but for {count} of {len(layers)} layers"
                trials = await self._try(name, request, [fastest.settings])

    async def _sensitive_layers(self, calibration: Sequence[Tensors]) -> list[str]:
        if self._sensitive is None:
            self._say("finding the layers that INT8 harms most")
            try:
                self._sensitive = await self._converter.sensitive_layers(calibration)
            except LoadError as error:
                self._trials.note_problem("INT8 with layers in float", error)
                self._sensitive = []
        return self._sensitive

    async def _try(
        self, name: str, request: ConvertRequest, choices: Sequence[Overrides] = ()
    ) -> list[Trial]:
        self._say(f"making and verifying {name}")
        try:
            conversion = await self._converter.make(name, request)
        except LoadError as error:
            self._trials.note_problem(name, error)
            return []
        verified = await self._verify(conversion, (choices or self._providers)[0])
        if verified is None:
            return []
        return await self._trials.run(
            conversion, verified, choices or self._usable(verified)
        )

    async def _try_bf16(self, conversion: Conversion, settings: Overrides) -> None:
        """The files stay as they are, and OpenVINO rounds them at each load."""
        self._say(f"verifying {conversion.name}")
        verified = await self._verify(conversion, settings)
        if verified and verified.plan.fallback_reason:
            self._trials.note_problem(conversion.name, verified.plan.fallback_reason)
        elif verified:
            await self._trials.run(conversion, verified, [settings])

    async def _verify(
        self, conversion: Conversion, settings: Overrides
    ) -> Verified | None:
        is_judged = self._runs.kind is not ModelKind.GENERATOR
        try:
            verified = await Verified.make(
                self._target, conversion.files, settings, is_judged=is_judged
            )
        except LoadError as error:
            self._trials.note_problem(conversion.name, error)
            return None
        self._stack.callback(verified.close)
        self._verified[conversion.name] = verified
        return verified

    def _usable(self, verified: Verified) -> list[Overrides]:
        """Returns the providers to try, without OpenVINO if it cannot run the model."""
        return (
            self._providers[-1:] if verified.plan.fallback_reason else self._providers
        )

    async def _tune_best(self) -> None:
        for knob in ("instances", "batches"):
            best = self._trials.best
            assert best.conversion and best.info
            verified = self._verified[best.conversion.name]
            target = self._target
            if knob == "instances":
                choices = instance_choices(target, best.settings, best.info)
            else:
                plan = verified.plan
                raw = self._runs.are_raw
                choices = batch_choices(target, best.settings, best.info, plan, raw)
            await self._trials.run(best.conversion, verified, choices, best.agreement)
