"""The steps that verify an export which generates text."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ...config.exports import CannotGenerate
from ...core.tensors import Array, Tensors
from ...engine.plan import CPU_GRAPH, ExecutionPlan, Sample
from ...engine.sessions import Run, RunFailure, open_cpu, open_for_inspection
from ...verification.drift import drift_reason
from ...verification.graph import interface, storage
from ...verification.graph.storage import StoredModel
from ...verification.precision import rounding_of
from ...verification.preparation import Prepared, prepare
from ...verification.request import VerifyRequest, expect_cpu_crash
from ...verification.trials import (
    Declined,
    fallback_reason_of,
    known_fallback_reason,
    open_guarded,
)
from ..decoder import Decoder, Prompt, StageGraph
from ..layout import LOGITS, CacheLayout, GenerationPlan, Stage
from .edits import streamline
from .export import read_export
from .trials import TrialPrompts, prefilled, rounding_error

_Graphs = dict[Stage, StageGraph]
# Small enough for the short prompts to take several runs.
_CHUNK_TOKENS = 4
# The trials show only a sample of the rounding errors, and long texts have larger ones.
_MARGIN_FACTOR, _LEAST_MARGIN = 16, 1e-5
_SAMPLES_KEPT = 2
_ALONE = "a batch changes its logits by more than rounding"
_EQUAL_ONLY = (
    "only sequences of equal length share their steps, as padding changes its logits"
)


class GenerationVerifier:
    """Raises `CannotGenerate` unless `Decoder` can drive the export."""

    def __init__(
        self,
        request: VerifyRequest,
        folder: Path,
        files: Mapping[str, StoredModel],
        positions: int | None,
    ) -> None:
        """`positions` is how many tokens the model takes, by its config.json."""
        self._request, self._tuning, self._folder = request, request.tuning, folder
        self._weight_bytes = sum(stored.weight_bytes for stored in files.values())
        self._export = read_export(files)
        self._layout = replace(self._export.layout, positions=positions)
        self._prepare = functools.cache(self._prepare_stage)
        self._rounding = 0.0

    def run(self) -> GenerationPlan:
        expect_cpu_crash(self._request, self._folder)
        step = self._prepare(Stage.STEP, True).plan
        self._tolerance = step.tolerance
        bounds = [b for b in step.guards.index_bounds if b.input == "position_ids"]
        limits = [self._layout.positions, *(bound.sizes[0] for bound in bounds)]
        positions = min(filter(None, limits), default=None)
        self._layout = replace(self._layout, positions=positions)
        try:
            self._run_original()
        except (RunFailure, ValueError, IndexError) as failure:
            raise CannotGenerate(f"a trial run failed: {failure}") from None
        stages, graphs, reason = self._choose_graphs()
        self._find_what_it_takes(graphs)
        return self._whole_plan(stages, reason)

    def _run_original(self) -> None:
        """Note the logits of the graphs as they were exported, on the CPU provider."""
        graphs: _Graphs = {}
        for stage, stored in self._export.models.items():
            storage.save(stored.model, path := self._folder / f"{stage}.original.onnx")
            inputs = interface.read_signature(stored.model)[0].inputs
            session = open_for_inspection(path, self._tuning.threads)
            graphs[stage] = StageGraph(session.run, inputs)
            path.unlink()
        decoder, has_encoder = self._decoder(graphs), self._layout.has_encoder
        _, logits = prefilled(decoder, Prompt([0, 0] * has_encoder, [0]))
        self._layout = replace(self._layout, vocabulary=logits.shape[1])
        trials = TrialPrompts(logits.shape[1], has_encoder, self._layout.positions)
        self._trials, self._prompts = trials, list(trials.unequal)
        self._expected = trials.alone(decoder, self._prompts)
        with contextlib.suppress(RunFailure):
            whole = trials.in_one_run(decoder, self._prompts[0])
            if self._disagrees(whole, self._expected[0, -1]):
                raise CannotGenerate(
                    "it gives other logits with its cache than without"
                )
        # The graph may have fewer positions than it or its config.json shows.
        with contextlib.suppress(RunFailure):
            self._expected = trials.alone(decoder, [*self._prompts, trials.long])
            self._prompts.append(trials.long)

    def _choose_graphs(self) -> tuple[dict[Stage, Prepared], _Graphs, str | None]:
        """The fastest graphs that are right, and any reason to leave OpenVINO."""
        reason = None
        for on_openvino in [True] * self._tuning.use_openvino + [False]:
            for rewrites_attention in (True, False):
                stages = {
                    stage: self._prepare(
                        stage, rewrites_attention and stage == Stage.STEP
                    )
                    for stage in self._export.models
                }
                try:
                    graphs = self._open(stages, on_openvino)
                    problem = self._compare(stages, graphs, on_openvino)
                except RunFailure as failure:
                    problem = (
                        fallback_reason_of(failure) if on_openvino else str(failure)
                    )
                if problem is None:
                    return stages, graphs, None if on_openvino else reason
            reason = problem
        raise CannotGenerate(f"the graphs that we prepared from it fail: {reason}")

    def _prepare_stage(self, stage: Stage, rewrites_attention: bool) -> Prepared:
        stored = copy.deepcopy(self._export.models[stage])
        if stage != Stage.ENCODER:
            streamline(stored.model, self._folder, self._layout, rewrites_attention)
        prefix = f"{stage}{'-rewritten' * rewrites_attention}."
        prepared = prepare(stored, self._folder, self._tuning.session, prefix)
        plan, guards = prepared.plan, prepared.plan.guards
        # The guards saw each entry of the cache when it was an output. And we make the
        # inputs ourselves, so their shapes always fit together.
        for tensor in (*self._layout.past, *self._layout.source):
            guards.float_limits.pop(tensor.name, None)
        guards.resizable_inputs, guards.screened = [], False
        inputs = tuple(replace(s, dimension_names=()) for s in plan.signature.inputs)
        plan.signature = replace(plan.signature, inputs=inputs)
        return prepared

    def _open(self, stages: Mapping[Stage, Prepared], on_openvino: bool) -> _Graphs:
        graphs, tuning = {}, self._tuning
        for stage, prepared in stages.items():
            plan = prepared.plan
            if not on_openvino:
                expect_cpu_crash(self._request, self._folder)
                path = self._folder / (plan.prefix + CPU_GRAPH)
                run: Run = open_cpu(path, tuning.session, tuning.threads).run
            elif reason := known_fallback_reason(self._request, prepared.findings):
                raise Declined(reason)
            else:
                run = open_guarded(prepared, self._folder, tuning, tuning.threads)
                plan.guards.screened = False
            graphs[stage] = StageGraph(run, plan.signature.inputs)
        return graphs

    def _compare(
        self, stages: Mapping[Stage, Prepared], graphs: _Graphs, on_openvino: bool
    ) -> str | None:
        """Returns what is wrong with the graphs. It also samples their runs."""
        sampled = {
            stage: StageGraph(_sampling(run, stages[stage].plan), inputs)
            for stage, (run, inputs) in graphs.items()
        }
        self._found = self._trials.alone(self._decoder(sampled), self._prompts)
        for prepared in stages.values():
            prepared.plan.compared = len(self._prompts)
        is_judged = self._tuning.verify or not on_openvino
        if is_judged and self._disagrees(self._expected, self._found):
            whose = "OpenVINO disagrees with the CPU provider: " * on_openvino
            return f"{whose}the logits differ"
        if is_judged and on_openvino and self._has_drifted(stages[Stage.STEP]):
            return drift_reason("by more than rounding")
        return None

    def _has_drifted(self, step: Prepared) -> bool:
        if self._tuning.accepts_drift or not self._tolerance.overall:
            return False
        both = {LOGITS: self._expected}, {LOGITS: self._found}
        return self._tolerance.difference(*both)[0] > rounding_of(step.graph)

    def _disagrees(self, expected: Array, got: Array) -> bool:
        if self._tolerance.overall:
            return bool(self._tolerance.disagreement({LOGITS: expected}, {LOGITS: got}))
        return rounding_error(expected, got) is None

    def _find_what_it_takes(self, graphs: _Graphs) -> None:
        """Allow each way of saving time that leaves the logits as they are."""
        trials, plain = self._trials, self._decoder(graphs)
        unequal = self._found[: len(trials.unequal)]

        def allow(
            expected: Array, run: Callable[[Decoder], Array], **changes: bool
        ) -> None:
            layout = replace(self._layout, **changes)  # type: ignore[arg-type]
            try:
                error = rounding_error(expected, run(self._decoder(graphs, layout)))
            except (RunFailure, ValueError, IndexError):
                # After a failure, OpenVINO fails valid runs too until it has had
                # others.
                with contextlib.suppress(RunFailure):
                    trials.alone(plain, trials.equal)
                return
            if error is not None:
                self._layout, self._rounding = layout, max(self._rounding, error)

        def alone(decoder: Decoder) -> Array:
            return trials.alone(decoder, trials.unequal)

        def mixed(decoder: Decoder) -> Array:
            delay = int(decoder.layout.takes_padding)
            return trials.together(decoder, trials.unequal, delay)

        if Stage.FIRST not in graphs:
            allow(unequal, alone, takes_chunks=True)
        allow(unequal, alone, takes_padding=True)
        if self._layout.takes_padding or self._layout.has_encoder:
            allow(unequal, mixed, takes_batches=True, takes_mixed_batches=True)
        if not self._layout.takes_batches:
            together = functools.partial(trials.together, prompts=trials.equal)
            allow(trials.alone(plain, trials.equal), together, takes_batches=True)
        if self._layout.takes_batches:
            margin = max(self._rounding * _MARGIN_FACTOR, _LEAST_MARGIN)
            self._layout = replace(self._layout, tie_margin=margin)

    def _decoder(self, graphs: _Graphs, layout: CacheLayout | None = None) -> Decoder:
        return Decoder(layout or self._layout, graphs, _CHUNK_TOKENS)

    def _whole_plan(
        self, stages: Mapping[Stage, Prepared], fallback_reason: str | None
    ) -> GenerationPlan:
        plans, layout = {s: found.plan for s, found in stages.items()}, self._layout
        warnings = list(dict.fromkeys(w for p in plans.values() for w in p.warnings))
        if not layout.takes_batches:
            warnings.append(f"each sequence is run alone, as {_ALONE}")
        elif not (layout.takes_padding and layout.takes_mixed_batches):
            warnings.append(_EQUAL_ONLY)
        both = {LOGITS: self._expected}, {LOGITS: self._found}
        whole = replace(
            plans[Stage.STEP],
            weight_bytes=self._weight_bytes,
            warnings=warnings,
            largest_difference=self._tolerance.difference(*both)[0],
            off_openvino=sum((p.off_openvino for p in plans.values()), Counter()),
            unbounded_reason="it generates text",
            fallback_reason=fallback_reason,
            unbatched_reason=None,
        )
        return GenerationPlan(layout, plans, whole)


def _sampling(run: Run, plan: ExecutionPlan) -> Run:
    """As `run`, but the first runs of different shapes become the plan's samples."""
    plan.samples = []

    def shapes(inputs: Tensors) -> list[tuple[int, ...]]:
        return [array.shape for array in inputs.values()]

    def run_and_keep(inputs: Tensors) -> Tensors:
        outputs, kept = run(inputs), [shapes(s.inputs) for s in plan.samples]
        if len(kept) < _SAMPLES_KEPT and shapes(inputs) not in kept:
            plan.samples.append(copy.deepcopy(Sample(inputs, outputs)))
        return outputs

    return run_and_keep
