"""Reads an ensemble's steps, and checks that they fit together."""

import graphlib
from collections.abc import Collection
from typing import Any

from ...core.errors import LoadError
from .model_config import EnsembleStep


def read_steps(
    scheduling: Any, inputs: Collection[str], outputs: Collection[str]
) -> tuple[EnsembleStep, ...]:
    """Returns the steps that the outputs need, each after those that it depends on."""
    steps = [
        EnsembleStep(
            step.model_name,
            # Triton counts versions from 1, so an unset one can only mean the newest.
            str(step.model_version) if step.model_version > 0 else None,
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
        )
        for step in scheduling.step
    ]
    producers: dict[str, int] = {}
    for number, step in enumerate(steps):
        for tensor in step.outputs.values():
            if tensor in producers or tensor in inputs:
                raise LoadError(f"ensemble_scheduling: {tensor!r} has two sources")
            producers[tensor] = number
    if not outputs:
        raise LoadError("output: an ensemble needs at least one")
    needs: dict[int, list[int]] = {}
    needed = list(outputs)
    for tensor in needed:
        if tensor not in producers:
            raise LoadError(f"ensemble_scheduling: no step gives {tensor!r}")
        if (number := producers[tensor]) not in needs:
            taken = [t for t in steps[number].inputs.values() if t not in inputs]
            needs[number] = [producers[name] for name in taken if name in producers]
            needed += taken
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise LoadError("ensemble_scheduling: the steps wait for each other") from None
    return tuple(steps[number] for number in order)
