"""Decides whether requests may share a run, with no row affecting another."""

from dataclasses import replace

import numpy as np

from ...core.tensors import Tensors
from ...engine.plan import ExecutionPlan
from ...engine.sessions import Run, RunFailure
from ..preparation import Prepared
from ..probes import ProbeGenerator, Style
from ..tracing import Tracer
from .rows import ROW_COUNTS, reason_rows_mix

_ROWS_OF_EACH_REQUEST = (1, 2, 1, 1, 3, 1, 1)


def unbatched_reason(
    prepared: Prepared, generator: ProbeGenerator, run: Run, tracer: Tracer
) -> str | None:
    """Returns why requests must not share a run, or None if they may.

    The graph must show that rows stay apart, and probes must confirm it.
    """
    plan = prepared.plan
    specs = plan.signature.inputs
    row_names = {name for spec in specs for name in spec.dimension_names[:1] if name}
    for spec in specs:
        if not spec.shape or spec.shape[0] != -1:
            return f"input {spec.name!r} has no free first dimension"
        if row_names.intersection(spec.dimension_names[1:]):
            return f"input {spec.name!r} has the batch's dimension on another axis too"
    if controls := plan.guards.control_inputs:
        return f"input {controls[0]!r} holds sizes or axes"
    if plan.tolerance.random_outputs:
        return "its outputs are random, so its rows cannot be compared"

    def request(rows: int, style: Style) -> Tensors:
        shapes = generator.shapes(rows, generator.size or 1)
        return generator.inputs([(rows, *shape[1:]) for shape in shapes], style)

    # The styles differ in scale, which exposes any statistic taken across rows.
    requests = []
    for style, rows in zip(generator.styles, _ROWS_OF_EACH_REQUEST, strict=False):
        inputs = request(rows, style)
        try:
            requests.append((rows, inputs, run(inputs)))
        except RunFailure:
            continue
    if len(requests) < 2 or not specs:
        return "it accepted too few generated requests to show that batching is safe"
    try:
        traces = [tracer(request(rows, Style.POSITIVE)) for rows in ROW_COUNTS]
    except RunFailure:
        return "it fails on a batch of generated rows"
    if reason := reason_rows_mix(prepared.graph, prepared.model.graph.node, traces):
        return reason
    for batch in (requests, requests[::-1], requests[:2]):
        if reason := _differs_in_batch(plan, batch, run):
            return reason
    return None


def _differs_in_batch(
    plan: ExecutionPlan, requests: list[tuple[int, Tensors, Tensors]], run: Run
) -> str | None:
    try:
        together = run(
            {
                spec.name: np.concatenate(
                    [inputs[spec.name] for _, inputs, _ in requests]
                )
                for spec in plan.signature.inputs
            }
        )
    except RunFailure:
        return "it fails on a batch of requests that it accepts one by one"
    total = sum(rows for rows, _, _ in requests)
    for name, array in together.items():
        if array.shape[:1] != (total,):
            return f"output {name!r} does not have one row for each row of the inputs"
    # One provider is compared with itself here, so no allowance is made for rounding
    # in quantised layers: a scale that is taken across the batch must show.
    tolerance = replace(plan.tolerance, relative=min(plan.tolerance.relative, 2e-3))
    end = 0
    for rows, _, alone in requests:
        start = end
        end = end + rows
        batched = {name: array[start:end] for name, array in together.items()}
        if disagreement := tolerance.disagreement(alone, batched):
            return f"its rows depend on each other: in a batch, {disagreement}"
    return None
