"""Decides whether a model runs in a process of its own."""

from ..config.settings import ModelOptions
from ..core.errors import LoadError
from ..engine.plan import LARGE_WEIGHT_BYTES, ExecutionPlan

# Opening a session holds the GIL, and so stops all else in its process for that long.
_MAX_COMPILE_SECONDS = 0.2
_BOUNDS = ("max_run_seconds", "max_memory_bytes")


def check_isolation(options: ModelOptions) -> None:
    """Refuses limits without a process, as only a process can stop a run."""
    if options.isolation == "none" and (bound := _bound_of(options)):
        raise LoadError(f"`{bound}` needs a process: remove it, or `isolation: none`")


def is_likely_isolated(options: ModelOptions, file_bytes: int) -> bool:
    """Predicts `isolation_reason` from what is known before verification."""
    if options.isolation != "auto":
        return options.isolation == "process"
    return file_bytes >= LARGE_WEIGHT_BYTES or bool(_bound_of(options))


def isolation_reason(options: ModelOptions, plan: ExecutionPlan) -> str | None:
    """Why the model gets a process of its own, or None if it does not."""
    if options.isolation != "auto":
        return "its settings say so" if options.isolation == "process" else None
    if bound := _bound_of(options):
        return f"it has `{bound}`"
    if plan.weight_bytes >= LARGE_WEIGHT_BYTES:
        return f"it has {plan.weight_bytes / 1e6:.0f} MB of weights"
    if plan.compile_seconds > _MAX_COMPILE_SECONDS:
        return f"it takes {plan.compile_seconds:.1f} s to compile"
    return plan.unbounded_reason


def _bound_of(options: ModelOptions) -> str | None:
    return next((bound for bound in _BOUNDS if getattr(options, bound)), None)
