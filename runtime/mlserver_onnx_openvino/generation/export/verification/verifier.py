"""The steps that verify an export which generates text."""

import contextlib
import copy
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....config.exports import CannotGenerate
from ....config.hub.model_config import Config
from ....core.child import report_status
from ....core.messages import CPU, OPENVINO
from ....core.resources import is_machine_busy
from ....core.tensors import Array, Tensors
from ....engine.plan import ExecutionPlan, Sample
from ....engine.sessions import Run, RunFailure, open_for_inspection
from ....graph import interface, storage
from ....graph.editor import NoMatch
from ....graph.storage import StoredModel
from ....native.library import instruction_set_for
from ....verification.drift import drift_reason
from ....verification.precision import rounding_of, rounds_rows, tolerance_for
from ....verification.request import VerifyRequest, expect_cpu_crash
from ....verification.trials import fallback_reason_of
from ...decoder import Decoder, Features, Prompt, StageGraph
from ...layout import LOGITS, CacheLayout, FeatureInput, GenerationPlan, Stage
from ..fusion.decoder import needs_cpu_provider
from ..fusion.projections import BLOCK_PRODUCT
from ..fusion.signing import sign_weights
from .batching import with_batching
from .export import read_export
from .race import seconds_per_request, seconds_to_encode
from .trials import CHUNK_TOKENS, CheckPrompts, quantisation_error, rounding_error
from .variants import Graphs, Variant, Variants, with_cached_encoder

_MAX_SAMPLES = 2
# OpenVINO takes twice the memory, so it has to be clearly faster.
_MIN_LEAD = 1.1
_REMATCHES = 3
# A larger decoder is not timed on OpenVINO, which would hold its weights twice.
_MAX_TIMED_BYTES = 1 << 30
_MADE_FOR_IT = "the file has operators that are made for it"
_ALONE = (
    "each sequence is run alone, as a batch changes its logits by more than rounding"
)
_EQUAL_ONLY = (
    "only sequences of equal length share their steps, as padding changes its logits"
)


class NativeOperatorsFailed(Exception):
    """The attempt has overwritten the weights, so they must be copied again."""


class _Choice(NamedTuple):
    """A variant that gives the right logits on a provider, with its sessions open."""

    variant: Variant
    on_openvino: bool
    graphs: Graphs
    logits: Array
    # The encoder runs on OpenVINO, while the other graphs run on the CPU provider.
    encodes_on_openvino: bool = False


class GenerationVerifier:
    """Verifies an export. It raises `CannotGenerate` unless `Decoder` can drive it."""

    def __init__(
        self,
        request: VerifyRequest,
        folder: Path,
        files: Mapping[str, StoredModel],
        config: Config,
        features: FeatureInput | None = None,
        no_native_reason: str | None = None,
    ) -> None:
        """`no_native_reason` says how our operators have failed in an earlier try."""
        self._no_native_reason = no_native_reason
        self._instruction_set = instruction_set_for(request.tuning.native_operators)
        # A decoding step is slower in a lower precision. So beside an encoder of
        # features, all is verified in f32 first, and only that encoder is then lowered.
        self._encoder_tuning = request.tuning
        if features:
            request = replace(request, tuning=request.tuning.in_f32())
        self._request = request
        self._tuning = request.tuning
        self._folder = folder
        self._weight_bytes = sum(stored.weight_bytes for stored in files.values())
        self._export = read_export(files, config, features)
        self._layout = self._export.layout
        self._variants = Variants(request, folder, self._export, self._instruction_set)
        self._rounds_rows = rounds_rows(self._export.models[Stage.STEP].model)
        self._fallback_reason: str | None = None
        self._provider_reason: str | None = None
        self._unfused_reason: str | None = None
        self._was_timed_while_busy = False
        self._has_rounded_encoder = False

    def run(self) -> GenerationPlan:
        expect_cpu_crash(self._request, self._folder)
        # `accepts_drift` says that the settings, or `optimize`, chose OpenVINO.
        is_chosen = self._tuning.use_openvino and self._tuning.accepts_drift
        step = self._variants.stages(self._variants_for(is_chosen)[0])[Stage.STEP].plan
        self._tolerance = step.tolerance
        bounds = [b for b in step.guards.index_bounds if b.input == "position_ids"]
        limits = [self._layout.positions, *(bound.sizes[0] for bound in bounds)]
        positions = min(filter(None, limits), default=None)
        self._layout = replace(self._layout, positions=positions)
        report_status(self._folder, 0.2, "running it as given")
        try:
            self._run_original()
        except (RunFailure, ValueError, IndexError) as failure:
            raise CannotGenerate(f"a trial run failed: {failure}") from None
        report_status(self._folder, 0.6, "comparing its faster forms")
        if not is_chosen and (native := self._with_native_operators()):
            return self._plan(native)
        models = (stored.model for stored in self._export.models.values())
        if sign_weights(models, self._folder):
            self._variants.discard()
        if not self._tuning.use_openvino:
            return self._plan(self._on_cpu())
        choice = self._on_openvino_or_cpu() if is_chosen else self._on_the_faster()
        if self._encoder_tuning != self._tuning:
            choice = self._with_rounded_encoder(choice)
        elif not is_chosen:
            choice = self._with_faster_encoder(choice)
        return self._plan(choice)

    def _run_original(self) -> None:
        """Note the logits of the graphs as they were exported, on the CPU provider."""
        graphs: Graphs = {}
        for stage, stored in self._export.models.items():
            path = self._folder / f"{stage}.original.onnx"
            storage.save(stored.model, path)
            inputs = interface.read_signature(stored.model)[0].inputs
            # Unless they are packed, each run would turn all its blocks into floats.
            packs = any(n.op_type == BLOCK_PRODUCT for n in stored.model.graph.node)
            session = open_for_inspection(path, self._tuning.threads, packs)
            graphs[stage] = StageGraph(
                with_cached_encoder(session.run, stage, self._layout), inputs
            )
            path.unlink()
        layout = self._layout
        decoder = Decoder(self._layout, graphs, CHUNK_TOKENS)
        source: Features | list[int] = [0, 0] if layout.has_encoder else []
        if layout.features:
            source = Features(np.zeros(layout.features.shape, np.float32), 0)
        cache, logits = decoder.prefill(Prompt(source, [0]))
        length = cache.source_lengths[0] if layout.features else 0
        self._layout = replace(
            layout, vocabulary=logits.shape[1], encoded_length=length
        )
        trials = CheckPrompts(self._layout)
        self._trials = trials
        self._prompts = list(trials.unequal)
        self._expected = trials.alone(decoder, self._prompts)
        with contextlib.suppress(RunFailure):
            whole = trials.in_one_run(decoder, self._prompts[0])
            if self._disagrees(whole, self._expected[0, -1]):
                raise CannotGenerate(
                    "it gives other logits with its cache than without"
                )
        # The graph may have fewer positions than it or its config.json shows.
        with contextlib.suppress(RunFailure):
            of_long = trials.alone(decoder, [trials.long])
            self._expected = np.concatenate([self._expected, of_long])
            self._prompts.append(trials.long)

    def _with_native_operators(self) -> _Choice | None:
        """Our operators round to 8 bits, so only a file that does so may have them."""
        can_fuse = Variant.FUSED in self._variants_for(on_openvino=False)
        if self._no_native_reason or not (self._rounds_rows and can_fuse):
            return None
        if not self._instruction_set:
            if self._tuning.native_operators:
                self._no_native_reason = "they have no build for this CPU"
            return None
        try:
            outcome = self._try(Variant.NATIVE, on_openvino=False)
        # A system may refuse to reserve the addresses for the cache's pages.
        except (NoMatch, OSError) as reason:
            outcome = str(reason)
        if isinstance(outcome, str):
            raise NativeOperatorsFailed(outcome)
        if self._tuning.use_openvino:
            self._provider_reason = _MADE_FOR_IT
        return outcome

    def _on_the_faster(self) -> _Choice:
        """Picks the faster provider.

        Each session has all the weights, so both are open only if OpenVINO leads.
        """
        if needs_cpu_provider(self._export.models[Stage.STEP].model):
            self._provider_reason = _MADE_FOR_IT
            return self._on_cpu()
        if self._export.models[Stage.STEP].weight_bytes > _MAX_TIMED_BYTES:
            self._provider_reason = f"{OPENVINO} would hold its large weights twice"
            return self._on_cpu()
        self._note_other_work()
        try:
            openvino_seconds = self._time(
                Variant.REWRITTEN, self._variants.open(Variant.REWRITTEN, True)
            )
        except RunFailure as failure:
            self._provider_reason = fallback_reason_of(failure)
            return self._on_cpu()
        choice = self._on_cpu()
        cpu_seconds = self._time(choice.variant, choice.graphs)
        self._note_other_work()
        faster = "it was {:.2f} times as fast as {} on this machine".format
        openvino_choice = (
            self._on_openvino() if openvino_seconds * _MIN_LEAD < cpu_seconds else None
        )
        if isinstance(openvino_choice, _Choice):
            # The machine's load may have changed in between, so now they are timed in
            # turns.
            for _ in range(_REMATCHES):
                cpu_seconds = min(
                    cpu_seconds, self._time(choice.variant, choice.graphs)
                )
                openvino_seconds = min(
                    openvino_seconds,
                    self._time(openvino_choice.variant, openvino_choice.graphs),
                )
            if openvino_seconds * _MIN_LEAD < cpu_seconds:
                self._provider_reason = faster(cpu_seconds / openvino_seconds, CPU)
                return openvino_choice
        expect_cpu_crash(self._request, self._folder)
        is_wrong = isinstance(openvino_choice, str)
        self._provider_reason = (
            str(openvino_choice)
            if is_wrong
            else faster(openvino_seconds / cpu_seconds, OPENVINO)
        )
        return choice

    def _with_faster_encoder(self, choice: _Choice) -> _Choice:
        """An encoder of features has long runs, for which OpenVINO may be faster."""
        if choice.on_openvino or not self._layout.features:
            return choice
        try:
            graphs = choice.graphs | self._variants.open(
                choice.variant, True, Stage.ENCODER
            )
            encoders = choice.graphs[Stage.ENCODER], graphs[Stage.ENCODER]
            cpu_seconds, openvino_seconds = seconds_to_encode(encoders, self._trials)
            self._note_other_work()
            if openvino_seconds * _MIN_LEAD < cpu_seconds:
                logits = self._trials.alone(
                    self._decoder(choice.variant, graphs), self._prompts
                )
                if not self._fault(choice.variant, logits, on_openvino=True):
                    speedup = cpu_seconds / openvino_seconds
                    self._provider_reason = (
                        f"{self._provider_reason}. Its encoder was {speedup:.2f} "
                        f"times as fast on {OPENVINO}, and runs there"
                    )
                    return _Choice(choice.variant, False, graphs, logits, True)
        except RunFailure:
            pass  # OpenVINO has declined the encoder, which stays where it is.
        expect_cpu_crash(self._request, self._folder)
        return choice

    def _with_rounded_encoder(self, choice: _Choice) -> _Choice:
        """Gives the encoder the lower precision of the settings, on OpenVINO."""
        tuning = self._encoder_tuning
        encoder = self._variants.stages(choice.variant)[Stage.ENCODER]
        tolerance = tolerance_for(encoder.graph, tuning.session.precision)
        try:
            opened = self._variants.open(choice.variant, True, Stage.ENCODER, tuning)
            graphs = choice.graphs | opened
            decoder = self._decoder(choice.variant, graphs)
            logits = self._trials.alone(decoder, self._prompts)
            problem = tolerance.disagreement({LOGITS: self._expected}, {LOGITS: logits})
        except RunFailure as failure:
            problem = fallback_reason_of(failure)
        if problem:
            encoder.plan.warnings.append(
                f"its encoder does not run in {tuning.session.precision}: {problem}"
            )
            expect_cpu_crash(self._request, self._folder)
            return choice
        encoder.plan.tolerance = tolerance
        self._has_rounded_encoder = True
        return _Choice(choice.variant, choice.on_openvino, graphs, logits, True)

    def _note_other_work(self) -> None:
        if not self._was_timed_while_busy:
            self._was_timed_while_busy = is_machine_busy(self._tuning.threads)

    def _time(self, variant: Variant, graphs: Graphs) -> float:
        # Without padding, each step has new shapes, and OpenVINO is slow on those.
        padded = replace(self._layout_of(variant), takes_padding=True)
        with contextlib.suppress(RunFailure):
            return seconds_per_request(Decoder(padded, graphs, 0), self._trials)
        return seconds_per_request(self._decoder(variant, graphs), self._trials)

    def _on_openvino_or_cpu(self) -> _Choice:
        outcome = self._on_openvino()
        # A guard may send a run to the CPU provider, for which these graphs have edits
        # of their own.
        if (
            self._layout.features
            and isinstance(outcome, _Choice)
            and isinstance(self._try(outcome.variant, on_openvino=False), str)
        ):
            outcome = self._try(Variant.PLAIN, on_openvino=True)
        if isinstance(outcome, _Choice):
            return outcome
        self._fallback_reason = outcome
        return self._on_cpu()

    def _on_cpu(self) -> _Choice:
        choice = self._choose(on_openvino=False)
        if isinstance(choice, str):
            raise CannotGenerate(f"the graphs that we prepared from it fail: {choice}")
        return choice

    def _on_openvino(self) -> _Choice | str:
        return self._choose(on_openvino=True)

    def _choose(self, on_openvino: bool) -> _Choice | str:
        """Returns the fastest correct variant, or what is wrong with the slowest."""
        problem = ""
        for variant in self._variants_for(on_openvino):
            outcome = self._try(variant, on_openvino)
            if isinstance(outcome, _Choice):
                return outcome
            problem = outcome
            if variant == Variant.FUSED:
                self._unfused_reason = f"the fused form fails: {problem}"
        return problem

    def _try(self, variant: Variant, on_openvino: bool) -> _Choice | str:
        """The sessions of a variant that fails are closed before the next ones open."""
        try:
            graphs = self._variants.open(variant, on_openvino)
            logits = self._sample(variant, graphs)
            problem = self._fault(variant, logits, on_openvino)
        except RunFailure as failure:
            return fallback_reason_of(failure) if on_openvino else str(failure)
        return problem or _Choice(variant, on_openvino, graphs, logits)

    def _variants_for(self, on_openvino: bool) -> list[Variant]:
        if not (on_openvino or self._layout.has_encoder):
            try:
                self._variants.stages(Variant.FUSED)
                return [Variant.FUSED, Variant.REWRITTEN, Variant.PLAIN]
            except NoMatch as reason:
                self._unfused_reason = str(reason)
        return [Variant.REWRITTEN, Variant.PLAIN]

    def _sample(self, variant: Variant, graphs: Graphs) -> Array:
        """Returns the logits of the trials.

        Their first runs become the samples of the plans.
        """
        stages = self._variants.stages(variant)
        for prepared in stages.values():
            prepared.plan.compared = len(self._prompts)
        if not variant.is_fused:
            graphs = {
                stage: StageGraph(_sampling(run, stages[stage].plan), inputs)
                for stage, (run, inputs) in graphs.items()
            }
        return self._trials.alone(self._decoder(variant, graphs), self._prompts)

    def _fault(self, variant: Variant, logits: Array, on_openvino: bool) -> str:
        is_judged = self._tuning.verify or not on_openvino
        if is_judged and self._disagrees(self._expected, logits, variant.is_fused):
            if on_openvino:
                return "OpenVINO disagrees with the CPU provider: the logits differ"
            return "the logits differ"
        may_drift = self._tuning.accepts_drift or not self._tolerance.overall
        if is_judged and on_openvino and not may_drift:
            graph = self._variants.stages(variant)[Stage.STEP].graph
            if self._difference(logits) > rounding_of(graph):
                return drift_reason("by more than rounding")
        return ""

    def _disagrees(
        self, expected: Array, actual: Array, is_fused: bool = False
    ) -> bool:
        if is_fused and self._tolerance.overall:
            return quantisation_error(expected, actual) is None
        if self._tolerance.overall:
            return bool(
                self._tolerance.disagreement({LOGITS: expected}, {LOGITS: actual})
            )
        return rounding_error(expected, actual) is None

    def _difference(self, logits: Array) -> float:
        return self._tolerance.difference({LOGITS: self._expected}, {LOGITS: logits})[0]

    def _layout_of(self, variant: Variant) -> CacheLayout:
        return variant.layout_from(self._layout)

    def _decoder(self, variant: Variant, graphs: Graphs) -> Decoder:
        return Decoder(self._layout_of(variant), graphs, CHUNK_TOKENS)

    def _plan(self, choice: _Choice) -> GenerationPlan:
        report_status(self._folder, 0.8, "trying batches")
        layout = with_batching(
            self._layout_of(choice.variant),
            choice.graphs,
            self._trials,
            choice.logits[: len(self._trials.unequal)],
            self._rounds_rows,
        )
        plans = {
            s: prepared.plan
            for s, prepared in self._variants.stages(choice.variant).items()
        }
        warnings = list(dict.fromkeys(w for p in plans.values() for w in p.warnings))
        if not layout.takes_batches:
            warnings.append(_ALONE)
        elif not (layout.takes_padding and layout.takes_mixed_batches):
            warnings.append(_EQUAL_ONLY)
        declined = (plan.off_openvino for plan in plans.values() if choice.on_openvino)
        summary = replace(
            plans[Stage.STEP],
            weight_bytes=self._weight_bytes,
            warnings=warnings,
            largest_difference=self._difference(choice.logits),
            off_openvino=sum(declined, Counter()),
            unbounded_reason="it generates text",
            fallback_reason=self._fallback_reason,
            unbatched_reason=None,
        )
        unfused = None if choice.on_openvino else self._unfused_reason
        stages: Collection[Stage] = []
        if choice.on_openvino:
            stages = plans
        elif choice.encodes_on_openvino:
            stages = [Stage.ENCODER]
        return GenerationPlan(
            layout,
            plans,
            summary,
            frozenset(stages),
            self._provider_reason,
            unfused,
            self._was_timed_while_busy,
            self._variants.operators_of(choice.variant),
            self._no_native_reason,
            self._has_rounded_encoder,
        )


def _sampling(run: Run, plan: ExecutionPlan) -> Run:
    """Wraps `run`, so that the first runs of different shapes become the plan's
    samples.
    """
    plan.samples = []

    def shapes(inputs: Tensors) -> list[tuple[int, ...]]:
        return [array.shape for array in inputs.values()]

    def run_and_keep(inputs: Tensors) -> Tensors:
        outputs = run(inputs)
        kept = [shapes(s.inputs) for s in plan.samples]
        if len(kept) < _MAX_SAMPLES and shapes(inputs) not in kept:
            plan.samples.append(copy.deepcopy(Sample(inputs, outputs)))
        return outputs

    return run_and_keep
