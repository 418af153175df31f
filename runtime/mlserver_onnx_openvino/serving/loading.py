"""Loads a model: verifies it, and opens it here or in other processes."""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from ..core.errors import LoadError
from ..core.files import ModelFiles
from ..core.logs import logger, printable
from ..core.messages import Backend, ModelInfo
from ..core.resources import available_cpus
from ..core.settings import ModelOptions
from ..engine.tuning import Tuning, tune
from ..pipelines.loading import ImportBusy
from ..pipelines.tasks import may_have_pipeline
from .isolation import check_isolation, is_likely_isolated, isolation_reason
from .load_slots import load_slot
from .opening import open_here
from .recipe import VerifiedModel
from .remote.backend import RemoteBackend
from .remote.hosts import Host, OwnProcess, head_start
from .threads import run_detached

_REPORT_SECONDS, _LONGEST_LOAD_SECONDS = 10, 3600


async def load_backend(
    name: str,
    files: ModelFiles,
    options: ModelOptions,
    *,
    max_batch_size: int,
    cpus: int | None = None,
    workers: Sequence[Callable[[], Host]] = (),
) -> Backend:
    """Cancelling this ends the load, and leaves nothing of it behind.

    `workers` stand for MLServer's workers. The model is opened in each of them or, if
    it is isolated, in as many processes of its own.
    """
    cpus = cpus or max(1, available_cpus() // max(len(workers), 1))
    tuning = tuning_for(options, files, cpus, max_batch_size)
    cancelled = threading.Event()
    size, copies = _file_bytes(files), max(len(workers), 1)
    early = copies if is_likely_isolated(options, size) else 0
    async with load_slot(size), head_start(early) as new_process, _timed(name) as say:
        verified = await run_detached(
            functools.partial(
                VerifiedModel, name, files, options, tuning, cpus, cancelled
            ),
            discard=VerifiedModel.close,
            cancelled=cancelled,
        )
        say("opening its sessions and any pipeline")
        try:
            backend, place = await open_verified(
                verified, options, workers, new_process
            )
        except BaseException:
            await run_detached(verified.close)
            raise
    _log_facts(name, verified, tuning, backend, place)
    _log_task(name, backend.info, options)
    return backend


@contextlib.asynccontextmanager
async def _timed(name: str) -> AsyncIterator[Callable[[str], None]]:
    """Logs a long load's progress, and ends one that is stuck. It yields a function
    that names the step."""
    steps, started = ["verifying it"], time.monotonic()

    async def report() -> None:
        for count in itertools.count(1):
            await asyncio.sleep(_REPORT_SECONDS * count)
            took = time.monotonic() - started
            logger.info(
                "model %r is still loading after %.0f s: %s", name, took, steps[-1]
            )

    reporter = asyncio.create_task(report())
    try:
        async with asyncio.timeout(_LONGEST_LOAD_SECONDS):
            yield steps.append
    except TimeoutError:
        raise LoadError(
            f"after {_LONGEST_LOAD_SECONDS:g} s, the load was still {steps[-1]}"
        ) from None
    finally:
        reporter.cancel()


def tuning_for(
    options: ModelOptions, files: ModelFiles, cpus: int, max_batch_size: int
) -> Tuning:
    check_isolation(options)
    has_task = may_have_pipeline(options, files)
    return replace(
        tune(options, cpus, max_batch_size), checks_rows=has_task or options.verify
    )


async def open_verified(
    verified: VerifiedModel,
    options: ModelOptions,
    workers: Sequence[Callable[[], Host]] = (),
    new_process: Callable[[], Host] = OwnProcess,
) -> tuple[Backend, str]:
    """The backend, which owns `verified` from then on, and where it runs in words."""
    reason = isolation_reason(options, verified.plan)
    if not reason and workers:
        return await RemoteBackend.open(workers, verified), "in MLServer's workers"
    if not reason:
        recipe, is_auto = (
            await run_detached(verified.recipe),
            options.isolation == "auto",
        )
        try:
            local = await open_here(recipe, verified.close, not is_auto)
        except ImportBusy as busy:
            reason = str(busy)
        else:
            return local, "in the server's process"
    hosts = [new_process] * max(len(workers), 1)
    place = f"{len(hosts)} processes" if len(hosts) > 1 else "a process"
    return await RemoteBackend.open(
        hosts, verified
    ), f"in {place} of its own, as {reason}"


def _file_bytes(files: ModelFiles) -> int:
    """The size of the model's files, and of external data that is named after them."""
    names = tuple(path.name for path in (files.model, *files.parts))
    try:
        beside = files.model.parent.iterdir()
        named = (path for path in beside if path.name.startswith(names))
        return sum(path.stat().st_size for path in named)
    except OSError:
        return 0  # The load itself reports this.


def _log_facts(
    name: str, verified: VerifiedModel, tuning: Tuning, backend: Backend, place: str
) -> None:
    plan, info = verified.plan, backend.info
    batch = info.max_sequences // info.instances or tuning.max_batch_size
    for warning in plan.warnings:
        logger.warning("model %r: %s", name, printable(warning))
    if batch > 1 and (reason := plan.unbatched_reason):
        logger.warning("model %r is served unbatched: %s", name, printable(reason))
        batch = 1
    instances = 1 if info.max_sequences else tuning.instances(plan.weight_bytes)
    logger.info(
        "model %r runs on %s in %d instance(s) of %d thread(s)%s, %s",
        name,
        info.placement.provider,
        info.instances,
        tuning.threads // instances,
        f", in batches of up to {batch}" if batch > 1 else "",
        place,
    )


def _log_task(name: str, info: ModelInfo, options: ModelOptions) -> None:
    if (task := info.task) and not task.problem:
        limit = "Prompts may have" if info.max_sequences else "Texts may have"
        logger.info(
            "model %r serves %s, as its %s say%s",
            name,
            printable(task.name),
            "settings" if options.pipeline else "files",
            f". {limit} {task.max_length} tokens" if task.max_length else "",
        )
