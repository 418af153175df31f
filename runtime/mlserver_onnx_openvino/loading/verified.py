"""Has a model verified, and keeps the copy that was verified."""

import contextlib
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
from ..core.child import call_in_child, status_of_child
from ..core.errors import LoadError
from ..core.logs import logger
from ..core.messages import CPU
from ..core.progress import progress
from ..core.threads import run_detached
from ..engine.tuning import Tuning
from ..engine.workspace import Workspace
from ..verification.request import OpenVINOCrashed, VerifyRequest
from .cache import VerificationCache
from .cache_key import CacheKey
from .kinds import Inspection, may_have_task
from .snapshot import Snapshot

_INSPECT = f"{__package__}.inspection:inspect"
_TIMEOUT_SECONDS = 30 * 60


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
        cache: VerificationCache | None = None,
    ) -> "VerifiedModel":
        """Verifies a model.

        `shapes` has the shapes of generated inputs, by their names.
        """
        request = VerifyRequest(files.model, tuning, shapes or {}, parts=files.parts)
        cancelled = threading.Event()
        work = functools.partial(cls, name, files, options, request, cache, cancelled)
        return await run_detached(work, discard=cls.close, cancelled=cancelled)

    def __init__(
        self,
        name: str,
        files: ModelFiles,
        options: ModelOptions,
        request: VerifyRequest,
        cache: VerificationCache | None,
        cancelled: threading.Event,
    ) -> None:
        self.files = files
        self._is_lent = False
        # It owns this too, once a load has set it.
        self.draft: VerifiedModel | None = None
        self.name = name
        self._workspace = Workspace()
        self._lock = threading.Lock()
        folder = self._workspace.path
        try:
            labels = read_labels(files.folders)
            has_task = may_have_task(options.chosen_pipeline, files)
            self._snapshot = Snapshot(files, folder) if has_task else None
            verify_request = replace(request, tuning=request.tuning.for_verification())
            job = Inspection(verify_request, files.folders, options.chosen_pipeline)
            status = functools.partial(status_of_child, folder)
            with progress(f"verifying model {name!r}", status, logger.info):
                verification, self.is_from_cache = _fetch_or_verify(
                    job, files, folder, cache, cancelled
                )
            self.plan = verification.plan
            self.kind = verification.kind
            self.generation = verification.generation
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
        """Restores any lost files of the copy, and returns where it is now."""
        with self._lock:
            folder = self._workspace.restored()
            files = self._spec.files
            try:
                if self._snapshot:
                    files = self._snapshot.restore(folder)
            except OSError as error:
                raise LoadError(f"cannot restore the model's files: {error}") from None
        draft = self.draft.spec() if self.draft else None
        return replace(self._spec, workspace=folder, files=files, draft=draft)

    def lent(self, options: ModelOptions, tuning: Tuning) -> "VerifiedModel":
        """Returns the same copy with other settings.

        Closing the result leaves this one open.
        """
        other = copy.copy(self)
        other._spec = replace(self._spec, options=options, tuning=tuning)  # noqa: SLF001
        other._is_lent = True  # noqa: SLF001 (of this same class)
        return other

    def close(self) -> None:
        with self._lock:
            if not self._is_lent:
                self._workspace.close()
                if self.draft:
                    self.draft.close()


def _fetch_or_verify(
    job: Inspection,
    files: ModelFiles,
    folder: Path,
    cache: VerificationCache | None,
    cancelled: threading.Event,
) -> tuple[Verification, bool]:
    """Returns the verification, and whether it came from the cache."""
    key = None
    # The key knows nothing of another device, or of its driver.
    if cache and job.request.tuning.session.device == "CPU":
        # The verification reports a file that cannot be read.
        with contextlib.suppress(OSError, LoadError):
            key = CacheKey(job, files)
    if cache and key and (verification := cache.fetch(key, folder)):
        return verification, True
    before = set(folder.iterdir())
    verification = verify(job, folder, cancelled)
    if cache and key and not verification.is_transient:
        cache.store(key, verification, sorted(set(folder.iterdir()) - before))
    return verification, False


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
        # That session ran some nodes on the CPU provider too, so try the CPU provider
        # alone.
        cpu_request = replace(job.request, fallback_reason=str(crash))
        result = verify(replace(job, request=cpu_request), folder, cancelled)
        return replace(result, is_transient=True)
    except subprocess.TimeoutExpired:
        raise LoadError(
            f"{what} timed out after {_TIMEOUT_SECONDS} s. Load it again, or set "
            f'"providers": ["{CPU}"] to do without OpenVINO'
        ) from None
    return verification
