"""Random small graphs, on awkward values and changing shapes, through a real server."""

import mmap
import re
import signal
from collections import Counter

from tests.support import v2

from . import servers
from .forks import in_child, on_two_cores
from .node_tests import OPENVINO, open_bare
from .oracle import Invalid, Oracle
from .random_graphs import generate
from .random_steps import STEPS

OUTCOMES = ON_OPENVINO, ON_CPU, INVALID, REFUSED, WRONG = (
    "right, on OpenVINO",
    "right, on the CPU provider",
    "an error, for an invalid request",
    "an error or a crash, for a valid one",
    "silently wrong",
)


def outcome_of(oracle, inputs, outputs, is_on_openvino):
    """`outputs` is None for an error. Returns the outcome, and any fault."""
    if outputs is not None:
        fault = oracle.fault(inputs, outputs)
        return WRONG if fault else ON_OPENVINO if is_on_openvino else ON_CPU, fault
    try:
        oracle.answer(inputs)
    except Invalid:
        return INVALID, None
    return REFUSED, None


def bare(seed):
    """The graph, and the outcome of each request on the bare OpenVINO provider."""
    graph = generate(seed, STEPS)
    found = mmap.mmap(-1, len(graph.requests))
    found[:] = bytes([OUTCOMES.index(REFUSED)]) * len(graph.requests)

    def work():
        signal.alarm(30)
        oracle, session = Oracle(graph.model), open_bare(graph.model, OPENVINO)
        names = [value.name for value in graph.model.graph.output]
        parts = session.get_provider_graph_assignment_info()
        is_used = any(part.ep_name == OPENVINO for part in parts)
        for index, (_, inputs) in enumerate(graph.requests):
            try:
                outputs = dict(zip(names, session.run(None, inputs), strict=True))
            except Exception:
                outputs = None
            found[index] = OUTCOMES.index(
                outcome_of(oracle, inputs, outputs, is_used)[0]
            )

    in_child(work)
    return graph, [OUTCOMES[number] for number in found[:]]


def judge(graph, served):
    """Each request's outcome, and whether the model stayed on OpenVINO."""
    if served.load_error:
        print(f"{graph.name}: {served.load_error}")
        return [REFUSED] * len(graph.requests), False
    oracle, outcomes, fallbacks = Oracle(graph.model), [], 0
    for style, inputs in graph.requests:
        reply = served.infer(inputs)
        assert reply.status_code in (200, 400), f"{graph.name}, {style}: {reply.text}"
        before, fallbacks = fallbacks, served.fallbacks(scope="request")
        stayed = served.facts()["provider"] == OPENVINO
        outputs = v2.read(reply) if reply.ok else None
        outcome, fault = outcome_of(
            oracle, inputs, outputs, stayed and fallbacks == before
        )
        if outcome in (WRONG, REFUSED):
            print(f"{graph.name}, {style}: {outcome}: {fault or reply.text:.200}")
        outcomes.append(outcome)
    return outcomes, stayed


def run(options):
    seeds = range(options.seed, options.seed + options.graphs)
    seeds = [seed for seed in seeds if re.search(options.only, f"graph-{seed}")]
    cases = on_two_cores(bare, seeds)
    after = servers.for_each([graph for graph, _ in cases], judge)
    pairs = Counter(
        pair
        for graph, before in cases
        for pair in zip(before, after[graph.name][0], strict=True)
    )
    print(f"\n{pairs.total():,} requests to {len(cases):,} graphs\n")
    print("| Outcome | Bare OpenVINO provider | This runtime |\n|---|--:|--:|")
    theirs, ours = Counter(), Counter()
    for (before, now), count in pairs.items():
        theirs[before] += count
        ours[now] += count
    for outcome in OUTCOMES:
        print(f"| {outcome} | {theirs[outcome]:,} | {ours[outcome]:,} |")
    sound = [
        after[graph.name][1]
        for graph, before in cases
        if ON_OPENVINO in before and {ON_OPENVINO, INVALID}.issuperset(before)
    ]
    share = sum(sound) / max(len(sound), 1)
    print(
        f"\nstill on OpenVINO: {sum(sound)} of {len(sound)} graphs, "
        f"{share:.1%} (floor 95%)"
    )
    kept, right = pairs[ON_OPENVINO, ON_OPENVINO], max(theirs[ON_OPENVINO], 1)
    print(f"and {kept:,} of {right:,} requests, {kept / right:.1%}")
    return not ours[WRONG] and share >= 0.95
