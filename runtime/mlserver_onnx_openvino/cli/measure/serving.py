"""Opens a model with one choice of settings after another, without a server."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...backends.base import Backend
from ...backends.configured import ConfiguredBackend
from ...backends.opening import open_task
from ...config.files import ModelFiles
from ...config.settings import ModelOptions
from ...core.messages import CPU
from ...core.resources import available_cpus
from ...engine.tuning import Tuning
from ...loading.cache import VerificationCache
from ...loading.loader import open_verified, tuning_for
from ...loading.model_source import options_of
from ...loading.verified import VerifiedModel
from ...tasks.base import Task
from .subject import Subject

ON_CPU = {"providers": [CPU], "provider_options": None}
ON_OPENVINO = {"providers": None, "provider_options": None}
# With any batch size, a verification finds out whether rows are independent.
_ANY_BATCH = 8


@dataclass(frozen=True)
class Settings:
    """What is laid over a model's own settings."""

    extra: Mapping[str, Any] = field(default_factory=dict)
    max_batch_size: int | None = None

    def changed(self, max_batch_size: int | None = None, **extra: Any) -> "Settings":
        size = self.max_batch_size if max_batch_size is None else max_batch_size
        return Settings({**self.extra, **extra}, size)


class Verified:
    """One form of a model, which was verified once for all settings, until `close`."""

    def __init__(self, subject: Subject, model: VerifiedModel) -> None:
        self._subject = subject
        self._model = model
        self.plan = model.plan
        self.kind = model.kind
        self.spec = model.spec

    @classmethod
    async def make(
        cls,
        subject: Subject,
        files: ModelFiles,
        settings: Settings,
        shapes: dict[str, tuple[int, ...]] | None = None,
        is_judged: bool = False,
        cache: VerificationCache | None = None,
    ) -> "Verified":
        """If `settings` choose the CPU provider, it cannot be opened on OpenVINO.

        `is_judged` says that the caller compares its answers with the original's.
        """
        options, tuning = _tuned(
            subject, files, settings.changed(_ANY_BATCH, verify=True)
        )
        tuning = replace(tuning, accepts_drift=tuning.accepts_drift or is_judged)
        model = await VerifiedModel.make(
            subject.name, files, options, tuning, shapes, cache
        )
        return cls(subject, model)

    @contextlib.asynccontextmanager
    async def opened(self, settings: Settings) -> AsyncIterator[Backend]:
        """In a process of its own, if a server would give it one."""
        subject = self._subject
        config = self._subject.source.config
        options, tuning = _tuned(subject, self._model.files, settings)
        backend, _ = await open_verified(self._model.lent(options, tuning), options)
        try:
            yield (
                ConfiguredBackend(subject.name, backend, config) if config else backend
            )
        finally:
            await backend.close()

    def task(self) -> Task | None:
        """A copy in this process, whose steps the caller may run. This blocks."""
        return open_task(self._model.spec())[0]

    def close(self) -> None:
        self._model.close()


def options_with(subject: Subject, settings: Settings) -> ModelOptions:
    own = subject.source.options.model_dump(exclude_unset=True)
    return options_of(own | dict(settings.extra), None)


def _tuned(
    subject: Subject, files: ModelFiles, settings: Settings
) -> tuple[ModelOptions, Tuning]:
    options = options_with(subject, settings)
    size = settings.max_batch_size
    size = subject.source.max_batch_size if size is None else size
    return options, tuning_for(options, files, available_cpus(), size)
