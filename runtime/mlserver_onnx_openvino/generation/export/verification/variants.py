"""Makes and opens the variants of an export that we can serve, fastest first."""

import copy
import enum
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ....core.errors import LoadError
from ....core.tensors import Tensors
from ....engine.plan import CPU_GRAPH
from ....engine.sessions import Run, RunFailure, open_cpu
from ....engine.tuning import Tuning
from ....graph.editor import Editor, NoMatch
from ....verification.preparation import Prepared, prepare
from ....verification.request import VerifyRequest, expect_cpu_crash
from ....verification.trials import Declined, known_fallback_reason, open_guarded
from ...decoder import StageGraph
from ...layout import LOGITS_TO_KEEP, CacheLayout, Stage
from ...model_runner import session_config
from ..fusion.decoder import fuse
from ..fusion.encoder import fuse_for_cpu, simplify_attention
from ..native_operators.attention import paged_layout, replace_attention
from ..native_operators.halves import halve_weights
from ..native_operators.norms import fold_norms
from ..native_operators.products import replace_products
from .edits import streamline
from .export import Export

Graphs = dict[Stage, StageGraph]
Stages = Mapping[Stage, Prepared]


class Variant(enum.StrEnum):
    # This is the fused variant, with our operators. Making it overwrites the weights.
    NATIVE = "native"
    # This uses ONNX Runtime's fused operators, for the CPU provider.
    FUSED = "fused"
    # This uses standard operators, whose attention reads the cache without copying it.
    # An encoder of features gets the attention that suits each provider. Beside it, the
    # CPU provider's step gets FP16 weights if they are exact.
    REWRITTEN = "rewritten"
    # This only removes the work whose result no step needs.
    PLAIN = "plain"

    @property
    def is_fused(self) -> bool:
        return self in (Variant.NATIVE, Variant.FUSED)

    def layout_from(self, exported: CacheLayout) -> CacheLayout:
        if self == Variant.NATIVE:
            return paged_layout(exported)
        return replace(exported, is_in_place=self == Variant.FUSED)


class CachedEncoder:
    """Runs an encoder of features once for each input, as the trials repeat them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._results = dict[bytes, Tensors]()

    def __call__(self, inputs: Tensors) -> Tensors:
        (features,) = inputs.values()
        key = features.tobytes()
        if key not in self._results:
            self._results[key] = self.run(inputs)
        return dict(self._results[key])


def with_cached_encoder(run: Run, stage: Stage, layout: CacheLayout) -> Run:
    return CachedEncoder(run) if stage == Stage.ENCODER and layout.features else run


class Variants:
    def __init__(
        self,
        request: VerifyRequest,
        folder: Path,
        export: Export,
        instruction_set: str | None,
    ) -> None:
        """`instruction_set` is the one for our operators."""
        self._instruction_set = instruction_set
        self._request = request
        self._folder = folder
        self._export = export
        self._layout = export.layout
        self._prepared: dict[tuple[Stage, Variant], Prepared | NoMatch] = {}
        self._has_half_weights = False

    def stages(self, variant: Variant) -> Stages:
        """Raises `NoMatch` if the export does not have that variant."""
        models = self._export.models
        if variant.is_fused and len(models) > 1:
            raise NoMatch("it has several graphs")
        edited = [Stage.STEP, Stage.ENCODER] if self._layout.features else [Stage.STEP]
        return {
            stage: self._stage(stage, variant if stage in edited else Variant.PLAIN)
            for stage in models
        }

    def operators_of(self, variant: Variant) -> str | None:
        """The instruction set of our operators, if the prepared variant has any."""
        is_halved = variant == Variant.REWRITTEN and self._has_half_weights
        return self._instruction_set if is_halved or variant == Variant.NATIVE else None

    def discard(self) -> None:
        """Forgets the variants that were prepared, after the export has changed."""
        self._prepared.clear()

    def open(
        self,
        variant: Variant,
        on_openvino: bool,
        only: Stage | None = None,
        tuning: Tuning | None = None,
    ) -> Graphs:
        graphs = {}
        tuning = tuning or self._request.tuning
        for stage, prepared in self.stages(variant).items():
            if only not in (None, stage):
                continue
            plan = prepared.plan
            if not on_openvino:
                expect_cpu_crash(self._request, self._folder)
                path = self._folder / (plan.prefix + CPU_GRAPH)
                layout = variant.layout_from(self._layout)
                config = session_config(
                    tuning.session, layout, self.operators_of(variant)
                )
                run: Run = open_cpu(path, config, tuning.threads).run
            elif reason := known_fallback_reason(self._request, prepared.findings):
                raise Declined(reason)
            else:
                run = open_guarded(prepared, self._folder, tuning, tuning.threads)
                plan.guards.screened = False
            graphs[stage] = StageGraph(
                with_cached_encoder(run, stage, self._layout), plan.signature.inputs
            )
        return graphs

    def _stage(self, stage: Stage, variant: Variant) -> Prepared:
        if (stage, variant) not in self._prepared:
            try:
                self._prepared[stage, variant] = self._prepare(stage, variant)
            except (NoMatch, RunFailure, LoadError, ValueError, LookupError) as problem:
                # A graph that only resembles our patterns is served as it is.
                if not variant.is_fused:
                    raise
                self._prepared[stage, variant] = NoMatch(str(problem))
        if isinstance(prepared := self._prepared[stage, variant], NoMatch):
            raise prepared
        return prepared

    def _prepare(self, stage: Stage, variant: Variant) -> Prepared:
        stored = self._export.models[stage]
        if variant == Variant.NATIVE:
            stored = replace(stored, model=self._stage(stage, Variant.FUSED).model)
        stored = copy.deepcopy(stored)
        layout = self._layout
        if variant == Variant.NATIVE:
            editor = Editor(stored.model, self._folder)
            replace_attention(editor, layout)
            replace_products(editor)
            fold_norms(editor)
        elif variant == Variant.FUSED:
            fuse(stored.model, self._folder, layout)
        elif stage != Stage.ENCODER:
            streamline(stored.model, self._folder, layout, variant == Variant.REWRITTEN)
        elif layout.features and variant == Variant.REWRITTEN:
            simplify_attention(stored.model, self._folder, layout.features)
        config = self._request.tuning.session
        prepared = prepare(stored, self._folder, config, f"{stage}-{variant}.")
        plan = prepared.plan
        if layout.features and variant == Variant.REWRITTEN:
            path = self._folder / (plan.prefix + CPU_GRAPH)
            if stage == Stage.ENCODER:
                fuse_for_cpu(path, math.prod(layout.source[0].shape))
            elif self._instruction_set:
                self._has_half_weights = halve_weights(path)
        guards = prepared.plan.guards
        # The guards saw each entry of the cache when it was an output. And we make the
        # inputs ourselves, so their shapes always fit together.
        for name in (LOGITS_TO_KEEP, *(t.name for t in (*layout.past, *layout.source))):
            guards.float_limits.pop(name, None)
        guards.resizable_inputs = []
        guards.screened = False
        inputs = tuple(replace(s, dimension_names=()) for s in plan.signature.inputs)
        plan.signature = replace(plan.signature, inputs=inputs)
        return prepared
