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
from .target import Target

ON_CPU = {"providers": [CPU], "provider_options": None}
ON_OPENVINO = {"providers": None, "provider_options": None}
# With any batch size, verification finds out whether the rows are independent.
_ANY_BATCH = 8


@dataclass(frozen=True)
class Overrides:
    """Settings that override a model's own."""

    extra: Mapping[str, Any] = field(default_factory=dict)
    max_batch_size: int | None = None

    def changed(self, max_batch_size: int | None = None, **extra: Any) -> "Overrides":
        size = self.max_batch_size if max_batch_size is None else max_batch_size
        return Overrides({**self.extra, **extra}, size)


class Verified:
    """One variant of a model, which is verified once for all settings.

    Close it afterwards.
    """

    def __init__(self, target: Target, model: VerifiedModel) -> None:
        self._target = target
        self._model = model
        self.plan = model.plan
        self.kind = model.kind
        self.generation = model.generation
        self.spec = model.spec

    @classmethod
    async def make(
        cls,
        target: Target,
        files: ModelFiles,
        overrides: Overrides,
        shapes: dict[str, tuple[int, ...]] | None = None,
        is_judged: bool = False,
        cache: VerificationCache | None = None,
    ) -> "Verified":
        """Verifies a variant.

        If `overrides` choose the CPU provider, it cannot open on OpenVINO.

        `is_judged` means that the caller compares its answers with the original's.
        """
        options, tuning = _tuned(
            target, files, overrides.changed(_ANY_BATCH, verify=True)
        )
        tuning = replace(tuning, accepts_drift=tuning.accepts_drift or is_judged)
        model = await VerifiedModel.make(
            target.name, files, options, tuning, shapes, cache
        )
        return cls(target, model)

    @contextlib.asynccontextmanager
    async def opened(self, overrides: Overrides) -> AsyncIterator[Backend]:
        """Opens the model, in a process of its own if a server would give it one."""
        target = self._target
        config = self._target.source.config
        options, tuning = _tuned(target, self._model.files, overrides)
        backend, _ = await open_verified(self._model.lent(options, tuning), options)
        try:
            yield (
                ConfiguredBackend(target.name, backend, config) if config else backend
            )
        finally:
            await backend.close()

    def task(self) -> Task | None:
        """Loads the task in this process, so that the caller can run its steps.

        This blocks.
        """
        return open_task(self._model.spec())[0]

    def close(self) -> None:
        self._model.close()


def options_with(target: Target, overrides: Overrides) -> ModelOptions:
    current = target.source.options.model_dump(exclude_unset=True)
    return options_of(current | dict(overrides.extra), None)


def _tuned(
    target: Target, files: ModelFiles, overrides: Overrides
) -> tuple[ModelOptions, Tuning]:
    options = options_with(target, overrides)
    size = overrides.max_batch_size
    size = target.source.max_batch_size if size is None else size
    return options, tuning_for(options, files, available_cpus(), size)
