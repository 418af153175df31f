"""What any process needs in order to serve a verified model."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..config.files import ModelFiles
from ..config.model_info import ModelKind, TaskInfo
from ..config.settings import ModelOptions
from ..core.errors import LoadError
from ..core.tensors import Labels
from ..core.threads import run_detached
from ..engine.plan import ExecutionPlan
from ..engine.tuning import Tuning
from ..engine.workspace import Workspace
from ..generation.layout import GenerationPlan
from ..tasks.base import Task
from .base import Backend


@dataclass(frozen=True)
class TaskSpec:
    """A model's task: a name in the registry, or a user's `module.Class`."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    # The task was chosen by the model's files, and not by a setting.
    is_detected: bool = False
    # Why a detected task cannot be served.
    problem: str | None = None


@dataclass(frozen=True)
class Verification:
    """The result of a load's child process.

    It can be cached, along with the workspace.
    """

    plan: ExecutionPlan
    task: TaskSpec | None = None
    generation: GenerationPlan | None = None
    # The files that the graphs refer to, relative to their folder.
    external_files: frozenset[str] = frozenset()
    # The result may have been an accident, so it must not be cached.
    is_transient: bool = False

    @property
    def kind(self) -> ModelKind:
        """A pipeline whose task was only detected may still fail to load it."""
        if self.generation:
            return ModelKind.GENERATOR
        if self.task and not self.task.problem:
            return ModelKind.PIPELINE
        return ModelKind.GRAPH


@dataclass(frozen=True)
class ModelSpec:
    """All that `open_here` needs to serve a model. It can be pickled."""

    name: str
    options: ModelOptions
    tuning: Tuning
    verification: Verification
    workspace: Path
    files: ModelFiles
    labels: Labels
    # The small model that guesses a generator's tokens.
    draft: "ModelSpec | None" = None

    def describe(self, task: Task) -> TaskInfo:
        """What callers may know about the model's loaded task."""
        assert self.verification.task
        return TaskInfo(
            self.verification.task.name,
            task.max_length,
            task.parameter_names,
            task.has_variable_results,
            task.operation,
            task.takes_chats,
            task.tool_format,
            task.has_encoder,
        )

    def open_workspace(self) -> Workspace:
        try:
            return Workspace(self.workspace)
        except OSError as error:
            raise LoadError(f"cannot open the model's copy: {error}") from None


class SpecSource(Protocol):
    """Owns a model's workspace, so that the model can be opened again.

    Its methods block.
    """

    name: str
    plan: ExecutionPlan

    def spec(self) -> ModelSpec: ...

    def close(self) -> None: ...


class InProcessBackend(Backend):
    """A backend that runs its model in this process.

    Its constructor compiles, and blocks.
    """

    # The backend closes this after it has shut down.
    source: SpecSource | None = None

    @abc.abstractmethod
    def shut_down(self) -> None:
        """The blocking part of `close`."""

    async def close(self) -> None:
        await run_detached(self.shut_down)
        if self.source:
            await run_detached(self.source.close)
