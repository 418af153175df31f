"""A verified model, and what any process needs in order to serve it."""

import copy
import functools
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import LoadError
from ..core.files import ModelFiles
from ..core.labels import Labels, read_labels
from ..core.settings import ModelOptions
from ..engine.plan import ExecutionPlan
from ..engine.tuning import Tuning
from ..engine.workspace import Workspace
from ..pipelines.tasks import may_have_pipeline, verify_request
from ..verification.launcher import run_child, verify
from .snapshot import Snapshot


@dataclass(frozen=True)
class Recipe:
    """`open_here` turns it into a serving model. It can be pickled."""

    name: str
    options: ModelOptions
    tuning: Tuning
    # The process's share of the machine.
    cpus: int
    plan: ExecutionPlan
    workspace: Path
    files: ModelFiles
    labels: Labels

    def open_workspace(self) -> Workspace:
        try:
            return Workspace(self.workspace)
        except OSError as error:
            raise LoadError(f"cannot open the model's copy: {error}") from None

    def for_bare_graph(self) -> "Recipe":
        """If the model generates text, this is the recipe for its graph as exported."""
        if not (self.plan.generation and (bare := self.plan.generation.bare_graph)):
            return self
        # It was verified on OpenVINO only if the settings insist on that.
        tuning = replace(self.tuning, use_openvino=self.tuning.insists_on_openvino)
        return replace(self, plan=bare, tuning=tuning)


class VerifiedModel:
    """Owns the copy of a model that was verified, until `close`. Its methods block."""

    def __init__(
        self,
        name: str,
        files: ModelFiles,
        options: ModelOptions,
        tuning: Tuning,
        cpus: int,
        cancelled: threading.Event,
        shapes: dict[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`shapes` are for the generated inputs, by their names."""
        self.files, self._is_lent = files, False
        self.name, self._workspace, self._lock = name, Workspace(), threading.Lock()
        folder = self._workspace.path
        try:
            labels = read_labels(files.folders)
            has_pipeline = may_have_pipeline(options, files)
            self._snapshot = Snapshot(files, folder) if has_pipeline else None
            request = replace(
                verify_request(options, files, tuning), shapes=shapes or {}
            )
            self.plan = verify(
                request, folder, functools.partial(run_child, cancelled=cancelled)
            )
            self._workspace.hold_files()
        except OSError as error:
            self.close()
            raise LoadError(f"cannot prepare {files.model}: {error}") from None
        except BaseException:
            self.close()
            raise
        self._recipe = Recipe(
            name, options, tuning, cpus, self.plan, folder, files, labels
        )

    def recipe(self) -> Recipe:
        """Puts back whatever has been lost of the copy, and says where it is now."""
        with self._lock:
            folder, files = self._workspace.restored(), self._recipe.files
            try:
                if self._snapshot:
                    files = self._snapshot.restore(folder)
                else:
                    # A file that has appeared since must not give the model a task.
                    files = replace(files, folders=())
            except OSError as error:
                raise LoadError(f"cannot restore the model's files: {error}") from None
        return replace(self._recipe, workspace=folder, files=files)

    def lent(self, options: ModelOptions, tuning: Tuning) -> "VerifiedModel":
        """The same copy with other settings. Closing that leaves this one open."""
        other = copy.copy(self)
        other._recipe = replace(self._recipe, options=options, tuning=tuning)  # noqa: SLF001
        other._is_lent = True  # noqa: SLF001 (of this same class)
        return other

    def close(self) -> None:
        with self._lock:
            if not self._is_lent:
                self._workspace.close()
