"""Has a model verified, and keeps the copy that was verified."""

import copy
import functools
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

from ..backends.spec import ModelSpec, Verification
from ..config.files import ModelFiles
from ..config.labels import read_labels
from ..config.settings import ModelOptions
from ..core.child import call_in_child
from ..core.errors import LoadError
from ..core.messages import CPU
from ..core.threads import run_detached
from ..engine.tuning import Tuning
from ..engine.workspace import Workspace
from ..verification.request import OpenVINOCrashed, VerifyRequest
from .kinds import Inspection, may_have_task
from .snapshot import Snapshot

_INSPECT, _TIMEOUT_SECONDS = f"{__package__}.inspection:inspect", 30 * 60


class VerifiedModel:
    """Owns the copy of a model that was verified, until `close`. Its methods block."""

    @classmethod
    async def make(
        cls,
        name: str,
        files: ModelFiles,
        options: ModelOptions,
        tuning: Tuning,
        shapes: dict[str, tuple[int, ...]] | None = None,
    ) -> "VerifiedModel":
        """`shapes` are for the generated inputs, by their names."""
        request = VerifyRequest(files.model, tuning, shapes or {}, parts=files.parts)
        cancelled = threading.Event()
        work = functools.partial(cls, name, files, options, request, cancelled)
        return await run_detached(work, discard=cls.close, cancelled=cancelled)

    def __init__(
        self,
        name: str,
        files: ModelFiles,
        options: ModelOptions,
        request: VerifyRequest,
        cancelled: threading.Event,
    ) -> None:
        self.files, self._is_lent = files, False
        self.name, self._workspace, self._lock = name, Workspace(), threading.Lock()
        folder = self._workspace.path
        try:
            labels = read_labels(files.folders)
            has_task = may_have_task(options.pipeline, files)
            self._snapshot = Snapshot(files, folder) if has_task else None
            job = Inspection(request, files.folders, options.pipeline)
            verification = verify(job, folder, cancelled)
            self.plan, self.generates = verification.plan, bool(verification.generation)
            self._workspace.hold_files()
        except OSError as error:
            self.close()
            raise LoadError(f"cannot prepare {files.model}: {error}") from None
        except BaseException:
            self.close()
            raise
        self._spec = ModelSpec(
            name, options, request.tuning, verification, folder, files, labels
        )

    def spec(self) -> ModelSpec:
        """Puts back whatever has been lost of the copy, and says where it is now."""
        with self._lock:
            folder, files = self._workspace.restored(), self._spec.files
            try:
                if self._snapshot:
                    files = self._snapshot.restore(folder)
            except OSError as error:
                raise LoadError(f"cannot restore the model's files: {error}") from None
        return replace(self._spec, workspace=folder, files=files)

    def lent(self, options: ModelOptions, tuning: Tuning) -> "VerifiedModel":
        """The same copy with other settings. Closing that leaves this one open."""
        other = copy.copy(self)
        other._spec = replace(self._spec, options=options, tuning=tuning)  # noqa: SLF001
        other._is_lent = True  # noqa: SLF001 (of this same class)
        return other

    def close(self) -> None:
        with self._lock:
            if not self._is_lent:
                self._workspace.close()


def verify(
    job: Inspection, folder: Path, cancelled: threading.Event | None = None
) -> Verification:
    """Has a child process write the model's prepared graphs into `folder`."""
    what = f"verifying {job.request.model}"
    try:
        verification: Verification = call_in_child(
            _INSPECT, job, folder, what, cancelled, _TIMEOUT_SECONDS
        )
    except OpenVINOCrashed as crash:
        if job.request.fallback_reason:
            raise
        # That session ran some nodes on the CPU provider, so the fault may be its own.
        alone = replace(job.request, fallback_reason=str(crash))
        return verify(replace(job, request=alone), folder, cancelled)
    except subprocess.TimeoutExpired:
        raise LoadError(
            f"{what} timed out after {_TIMEOUT_SECONDS} s. Load it again, or set "
            f'"providers": ["{CPU}"] to do without OpenVINO'
        ) from None
    return verification
