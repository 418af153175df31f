"""Loads a model: verifies it, and opens it here or in other processes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from ..backends.base import Backend
from ..backends.opening import open_here
from ..backends.remote.backend import RemoteBackend
from ..backends.remote.spawning import prestarted, start_model_process
from ..config.files import ModelFiles
from ..config.model_info import ModelInfo, ModelKind
from ..config.settings import ModelOptions
from ..core.errors import LoadError
from ..core.logs import logger, printable
from ..core.progress import progress
from ..core.threads import run_detached
from ..engine.tuning import Tuning, tune
from ..ipc.process import ChildProcess
from ..tasks.custom.importing import ImportBusy
from .cache import VerificationCache
from .draft_model import add_draft_model
from .isolation import check_isolation, is_likely_isolated, isolation_reason
from .kinds import has_user_code, may_have_task
from .load_slots import load_slot
from .memory import file_bytes, require_memory_to_load
from .verified import VerifiedModel

_MAX_LOAD_SECONDS = 3600


async def load_backend(
    name: str,
    files: ModelFiles,
    options: ModelOptions,
    *,
    max_batch_size: int,
    cpus: int,
    workers: int = 0,
) -> Backend:
    """Verifies and opens a model. Cancelling this leaves nothing of the load behind.

    Our own code runs in parallel on threads. So only a user's Python pipeline gets a
    process for each of MLServer's `workers`.
    """
    copies = max(workers, 1) if has_user_code(options.chosen_pipeline) else 1
    tuning = tuning_for(options, files, max(cpus // copies, 1), max_batch_size)
    size = file_bytes(files)
    prestart_count = copies if copies > 1 or is_likely_isolated(options, size) else 0
    async with (
        load_slot(size),
        prestarted(prestart_count) as new_process,
        _time_limit() as set_stage,
    ):
        await run_detached(lambda: require_memory_to_load(files, tuning))
        cache = VerificationCache.configured()
        verified = await VerifiedModel.make(name, files, options, tuning, cache=cache)
        try:
            await add_draft_model(verified, options, tuning, cache)
            set_stage("opening its sessions and any pipeline")
            with progress(f"opening model {name!r}", write_line=logger.info):
                backend, place = await open_verified(
                    verified, options, copies, new_process
                )
        except BaseException:
            await run_detached(verified.close)
            raise
    _log_facts(name, verified, tuning, backend, place)
    _log_task(name, backend.info, options)
    return backend


@contextlib.asynccontextmanager
async def _time_limit() -> AsyncIterator[Callable[[str], None]]:
    """Ends a load that is stuck. It yields a function that takes the current stage."""
    steps = ["verifying it"]
    try:
        async with asyncio.timeout(_MAX_LOAD_SECONDS):
            yield steps.append
    except TimeoutError:
        raise LoadError(
            f"after {_MAX_LOAD_SECONDS:g} s, the load was still {steps[-1]}"
        ) from None


def tuning_for(
    options: ModelOptions, files: ModelFiles, cpus: int, max_batch_size: int
) -> Tuning:
    check_isolation(options)
    has_task = may_have_task(options.chosen_pipeline, files)
    return replace(
        tune(options, cpus, max_batch_size), checks_rows=has_task or options.verify
    )


async def open_verified(
    verified: VerifiedModel,
    options: ModelOptions,
    copies: int = 1,
    new_process: Callable[[], ChildProcess] = start_model_process,
) -> tuple[Backend, str]:
    """Returns the backend, which then owns `verified`, and a description of where it
    runs.
    """
    reason = isolation_reason(options, verified.plan)
    if copies > 1:
        reason = "its pipeline has one for each of `parallel_workers`"
    if not reason:
        spec = await run_detached(verified.spec)
        try:
            local = await open_here(spec, options.isolation != "auto")
            local.source = verified
            return local, "in the server's process"
        except ImportBusy as busy:
            reason = str(busy)
    backend = await RemoteBackend.open(verified, copies, new_process)
    place = f"{copies} processes" if copies > 1 else "a process"
    return backend, f"in {place} of its own, as {reason}"


def _log_facts(
    name: str, verified: VerifiedModel, tuning: Tuning, backend: Backend, place: str
) -> None:
    plan = verified.plan
    info = backend.info
    batch = info.max_sequences or tuning.max_batch_size
    if verified.is_from_cache:
        logger.info("model %r was verified before, and comes from the cache", name)
    for warning in plan.warnings + tuning.warnings:
        logger.warning("model %r: %s", name, printable(warning))
    if batch > 1 and (reason := plan.unbatched_reason):
        logger.warning("model %r is served unbatched: %s", name, printable(reason))
        batch = 1
    if reason := info.placement.provider_reason:
        provider = info.placement.provider
        logger.info("model %r takes %s, as %s", name, provider, printable(reason))
    instances = tuning.instances(plan.weight_bytes)
    if info.kind is ModelKind.GENERATOR:
        instances = 1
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
    if task := info.task:
        is_generator = info.kind is ModelKind.GENERATOR
        limit = "Prompts may have" if is_generator else "Texts may have"
        logger.info(
            "model %r serves %s, as its %s say%s",
            name,
            printable(task.name),
            "settings" if options.chosen_pipeline else "files",
            f". {limit} {task.max_length} tokens" if task.max_length else "",
        )
