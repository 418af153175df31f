"""Latency and throughput of a runner, on one request."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...core.tensors import Tensors
from ...engine.runner import Runner

_SECONDS = 0.5
_FEWEST_RUNS = 3


def latency_ms(runner: Runner, inputs: Tensors) -> float:
    return 1000 * statistics.median(_times(runner, 0, inputs))


def requests_a_second(runner: Runner, inputs: Tensors, stacked: int = 1) -> float:
    """With every instance at work, on `stacked` requests at a time."""
    if stacked > 1:
        inputs = {name: np.concatenate([a] * stacked) for name, a in inputs.items()}
    with ThreadPoolExecutor(runner.instances) as pool:
        instances = pool.map(
            lambda instance: _times(runner, instance, inputs), range(runner.instances)
        )
        return stacked * sum(len(times) / sum(times) for times in instances)


def _times(runner: Runner, instance: int, inputs: Tensors) -> list[float]:
    runner.run(instance, inputs)  # A new shape is slow the first time.
    times, end = list[float](), time.perf_counter() + _SECONDS
    while (started := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
        runner.run(instance, inputs)
        times.append(time.perf_counter() - started)
    return times
