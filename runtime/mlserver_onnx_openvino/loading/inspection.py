"""In a child process: decides what kind a model is, and verifies it as that."""

import contextlib
import copy
import functools
from dataclasses import replace
from pathlib import Path

from ..backends.spec import TaskSpec, Verification
from ..config.exports import CannotGenerate, files_to_read
from ..config.hub.folder import find
from ..config.hub.model_config import Config, read_config
from ..config.hub.other_kinds import other_kind
from ..config.hub.piper import is_voice
from ..core.child import report_status
from ..core.errors import LoadError
from ..core.resources import shortage_in
from ..core.tensors import listed
from ..engine.installation import why_openvino_is_missing
from ..engine.plan import CPU_GRAPH, OPENVINO_GRAPH, ExecutionPlan
from ..engine.sessions import RunFailure, has_openvino, openvino_devices
from ..generation.export.verification.export import (
    has_cache,
    is_cached_embedder,
)
from ..generation.export.verification.verifier import (
    GenerationVerifier,
    NativeOperatorsFailed,
)
from ..generation.layout import GenerationPlan
from ..graph import storage
from ..tasks.base import TaskModel
from ..tasks.registry import GENERATORS, TASKS, generator_for, load_task
from ..tasks.text_generation import TextGeneration
from ..verification.drift import accepts_drift, refuse_overflow
from ..verification.request import VerifyRequest
from ..verification.verifier import GraphVerifier
from ..verification.voices.verifier import verify_voice
from .kinds import Inspection, chosen_task, detected_task, has_hub_files

_EMPTY_CACHES = "it embeds texts with empty caches, and those can crash OpenVINO"


def inspect(job: Inspection, folder: Path) -> Verification:
    """Writes the model's prepared graphs into `folder`."""
    request = job.request
    try:
        _require_device(request.tuning.session.device)
        tuning = replace(request.tuning, accepts_drift=accepts_drift(request))
        job = replace(job, request=replace(request, tuning=tuning))
        report_status(folder, 0, "copying its weights")
        files = _load_all(job, folder)
        report_status(folder, 0.1, "preparing its graphs")
        verification = _decide(job, folder, files)
        if generation := verification.generation:
            # The variants that lost, and the weights that were packed, are no longer
            # needed.
            paths = []
            for stage, plan in generation.stages.items():
                paths.append(folder / (plan.prefix + CPU_GRAPH))
                if stage in generation.on_openvino:
                    paths.append(folder / (plan.prefix + OPENVINO_GRAPH))
            storage.compact(paths, folder)
        external = frozenset().union(*(each.external_files for each in files.values()))
        # A task's problem mentions paths, and may be a library that is about to be
        # installed.
        is_transient = bool(
            verification.task
            and verification.task.problem
            and verification.task.name in TASKS
        ) or bool(shortage_in(repr(verification.plan.fallback_reason)))
        return replace(verification, external_files=external, is_transient=is_transient)
    except LoadError:
        raise
    except OSError as error:
        raise LoadError(
            f"cannot prepare {request.model} in {folder}: {error}"
        ) from None
    except Exception as error:
        raise LoadError(f"cannot verify {request.model}: {error!r:.500}") from None


def _load_all(job: Inspection, folder: Path) -> dict[str, storage.StoredModel]:
    """Loads the graphs, and returns them by the names of their files."""
    request = job.request
    if job.pipeline and job.pipeline["type"] not in GENERATORS and request.parts:
        raise LoadError(
            f"pipeline {job.pipeline['type']} needs one graph, but the folder holds "
            f"{listed(part.name for part in request.parts)}: point parameters.uri at "
            "one, or remove `pipeline` to generate text with them all"
        )
    parts = files_to_read(request.parts) if request.parts else [request.model]
    return {part.name: _load(request, part, folder) for part in parts}


def _decide(
    job: Inspection, folder: Path, files: dict[str, storage.StoredModel]
) -> Verification:
    request = job.request
    task = chosen_task(job.pipeline) if job.pipeline else None
    if request.parts or (task and task.name in GENERATORS):
        generation = _verify_generator(job, folder, files)
        name = TextGeneration.name
        if generation.layout.features:
            name, _ = generator_for(_config_of(job), job.folders)
        if task and task.name != name:
            raise LoadError(
                f"pipeline.type: this export is for {name}, not {task.name}"
            )
        return Verification(generation.whole, task or TaskSpec(name), generation)
    (stored,) = files.values()
    if not job.pipeline and _has_text_files(job):
        if is_cached_embedder(stored.model):
            if not request.tuning.insists_on_openvino:
                request = replace(request, fallback_reason=_EMPTY_CACHES)
        elif has_cache(stored.model):
            return _generator_or_graph(job, folder, stored)
    report_status(folder, 0.2, "comparing the providers")
    try:
        plan = _verify_graph(request, folder, stored)
    except LoadError as error:
        if job.pipeline or not (kind := other_kind(_config_of(job))):
            raise
        raise LoadError(
            f"it is for {kind}, for which this runtime has no task, and its bare graph "
            f"cannot be served either: {error}"
        ) from None
    if not job.pipeline:
        task = detected_task(job.folders, plan.signature)
    return Verification(plan, task)


def _verify_graph(
    request: VerifyRequest, folder: Path, stored: storage.StoredModel
) -> ExecutionPlan:
    inputs = {value.name for value in stored.model.graph.input}
    if is_voice(inputs) and not request.tuning.insists_on_openvino:
        # A graph that only has the same inputs as a voice is verified as any other.
        with contextlib.suppress(RunFailure):
            return verify_voice(request, folder, copy.deepcopy(stored))
    return GraphVerifier(request, folder, stored).run()


def _generator_or_graph(
    job: Inspection, folder: Path, stored: storage.StoredModel
) -> Verification:
    """Verifies a model that no setting asks to generate.

    If it cannot, its graph is served.
    """
    task = TaskSpec(TextGeneration.name, is_detected=True)
    try:
        generation = _verify_generator(job, folder, {job.request.model.name: stored})
    except CannotGenerate as error:
        problem: LoadError = error
    else:
        try:
            load_task(
                task.name, {}, TaskModel("", job.folders, generation.whole, generation)
            )
            return Verification(generation.whole, task, generation)
        except LoadError as error:
            if shortage_in(str(error)):
                raise
            problem = error
    # The attempt may have changed the weights where they lie.
    stored = _load(job.request, job.request.model, folder)
    plan = GraphVerifier(job.request, folder, stored).run()
    if plan.cpu_fault:
        # The graph cannot be served either, and the user can mend the first problem.
        raise problem
    return Verification(plan, replace(task, problem=str(problem)))


def _verify_generator(
    job: Inspection, folder: Path, files: dict[str, storage.StoredModel]
) -> GenerationPlan:
    config = _config_of(job)
    _, features = generator_for(config, job.folders)
    request = job.request
    verifier = functools.partial(GenerationVerifier, request, folder)
    try:
        try:
            return verifier(files, config, features).run()
        except NativeOperatorsFailed as failure:
            reason = str(failure)
        return verifier(_load_all(job, folder), config, features, reason).run()
    except CannotGenerate as cause:
        inputs = [v.name for each in files.values() for v in each.model.graph.input]
        explained = cause.explained(config.model_type, other_kind(config, inputs))
        raise CannotGenerate(str(explained)) from None


def _config_of(job: Inspection) -> Config:
    try:
        return read_config(job.folders)
    except LoadError:
        # The task reports a broken file.
        return Config()


def _has_text_files(job: Inspection) -> bool:
    tokenizer = find(job.folders, "tokenizer.json", "source.spm")
    return bool(tokenizer) and has_hub_files(job.folders)


def _load(request: VerifyRequest, path: Path, folder: Path) -> storage.StoredModel:
    stored = storage.load(path, folder, f"{path.stem}." if request.parts else "")
    refuse_overflow(request, stored, folder)
    return stored


def _require_device(device: str) -> None:
    """Refuses a missing device, for which ONNX Runtime would silently use the CPU
    provider.
    """
    if device == "CPU":
        return
    if not has_openvino():
        raise LoadError(f"device {device} cannot be used: {why_openvino_is_missing()}")
    devices = openvino_devices()
    if not {device, f"{device}.0", device.removesuffix(".0")} & set(devices):
        raise LoadError(
            f"device {device} is not on this machine; OpenVINO has {devices}"
        )
