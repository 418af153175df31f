"""Opens the sessions of a verified generator, and provides its `Decoder`."""

import functools
from dataclasses import replace

from ..core.messages import Placement
from ..core.runtime_tuning import return_free_memory
from ..core.tensors import Tensors
from ..engine.runner import Runner
from ..engine.sessions import SPINNING_ENTRY, SessionConfig
from ..engine.tuning import Tuning
from ..engine.workspace import Workspace
from .decoder import Decoder, StageGraph
from .layout import CacheLayout, GenerationPlan, Stage

# A step is hundreds of short operators. The CPU provider saves a sixth of its time if
# its threads spin between them. They stop when the run ends.
_SPINNING = {SPINNING_ENTRY: "1", "session.force_spinning_stop": "1"}


def session_config(
    config: SessionConfig, layout: CacheLayout, native_operators: str | None
) -> SessionConfig:
    cache = (tensor.name for tensor in layout.past if layout.is_in_place)
    options = config.session_options
    if layout.is_paged:
        # ONNX Runtime would keep a plan for each set of shapes, and ours keep changing.
        options = {"enable_mem_pattern": False} | options
    return replace(
        config,
        config_entries=_SPINNING | config.config_entries,
        session_options=options,
        in_place=tuple(cache),
        native_operators=native_operators,
    )


class ModelRunner:
    """Owns a workspace, and a guarded runner for each graph, until `close`.

    The constructor compiles the sessions, so call it off the event loop. One thread at
    a time may use `decoder`. Its runs take all of the model's threads, as a step is
    bound by reading the weights and a second instance would read them again.
    """

    def __init__(
        self,
        name: str,
        generation: GenerationPlan,
        tuning: Tuning,
        workspace: Workspace,
        chunk_tokens: int,
    ) -> None:
        self.plan = generation
        summary = generation.whole
        self._workspace = workspace
        # This counts the runs that a guard has sent to the CPU provider.
        self.diversions = 0
        session = session_config(
            tuning.session, generation.layout, generation.native_operators
        )
        tuning = replace(tuning, session=session, chosen_instances=1)
        self._runners: list[Runner] = []
        graphs = {}
        for stage in sorted(generation.stages, key=lambda stage: stage != Stage.STEP):
            # Only the first runner logs why the model has fallen back.
            reason = None if self._runners else summary.fallback_reason
            plan = replace(generation.stages[stage], fallback_reason=reason)
            tries_openvino = tuning.use_openvino and bool(
                reason or stage in generation.on_openvino
            )
            stage_tuning = replace(tuning, use_openvino=tries_openvino)
            is_rounded = stage == Stage.ENCODER and generation.has_rounded_encoder
            if generation.layout.features and not is_rounded:
                stage_tuning = stage_tuning.in_f32()
            runner = Runner(name, plan, stage_tuning, workspace)
            self._runners.append(runner)
            run = functools.partial(self._run, runner)
            graphs[stage] = StageGraph(run, plan.signature.inputs)
        self.decoder = Decoder(generation.layout, graphs, chunk_tokens)
        self.placement = self._joint_placement()
        if generation.layout.is_fused:
            # Its plan has no samples to warm the session with.
            self.decoder.step(self.decoder.new_cache(1), [0])
        return_free_memory()

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
        self._workspace.close()
        return_free_memory()

    def _run(self, runner: Runner, inputs: Tensors) -> Tensors:
        run = runner.run(0, inputs)
        if run.diverted:
            self.diversions += 1
            self.placement = self._joint_placement()
        return run.outputs

    def _joint_placement(self) -> Placement:
        """Returns the placement of any graph that has left OpenVINO, with all graphs'
        nodes.
        """
        placements = [runner.placement for runner in self._runners]
        is_on_openvino = Stage.STEP in self.plan.on_openvino
        precisions = (placement.precision for placement in placements)
        return replace(
            next(
                (placement for placement in placements if placement.fallback_reason),
                placements[0],
            ),
            precision=next((p for p in precisions if p != "f32"), "f32"),
            openvino_nodes=sum(placement.openvino_nodes for placement in placements),
            total_nodes=sum(placement.total_nodes for placement in placements),
            provider_reason=self.plan.provider_reason,
            native_operators=None if is_on_openvino else self.plan.native_operators,
        )
