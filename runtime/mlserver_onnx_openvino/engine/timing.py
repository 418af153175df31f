"""Times runs at a load, to choose between ways of serving a model."""

import time
from collections.abc import Callable, Sequence

# A model with fewer weights is bound by the work around its runs, and is not timed.
MIN_WEIGHT_BYTES = 1 << 20


def fastest_times(runs: Sequence[Callable[[], object]], turns: int = 3) -> list[float]:
    """Returns each run's least seconds, since other work only adds to them.

    The runs take turns, as a machine's speed drifts.
    """
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(turns):
        for run, own in zip(runs, seconds, strict=True):
            started = time.perf_counter()
            run()
            own.append(time.perf_counter() - started)
    return list(map(min, seconds))
