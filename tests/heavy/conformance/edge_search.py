"""Each operator on edge shapes and values, twice, on memory with different bytes in it.

A provider that leaves output unwritten, or reads past a buffer, gives two answers. This
needs to control the memory, so it drives the engine in forked processes, with no
server.
"""

import contextlib
import mmap
import re
import signal
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import mlserver_onnx_openvino.loading.inspection  # noqa: F401 (once, before the forks)
from mlserver_onnx_openvino.core import child
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError, OutOfMemory
from mlserver_onnx_openvino.core.logs import logger
from mlserver_onnx_openvino.engine.runner import Runner
from mlserver_onnx_openvino.engine.sessions import SessionConfig
from mlserver_onnx_openvino.engine.tuning import Tuning
from mlserver_onnx_openvino.engine.workspace import Workspace
from mlserver_onnx_openvino.loading.kinds import Inspection
from mlserver_onnx_openvino.loading.verified import verify
from mlserver_onnx_openvino.verification.reference import FILLS, memory_filled_with
from mlserver_onnx_openvino.verification.request import VerifyRequest
from tests.support import graphs

from .edge_cases import around
from .examples import examples
from .forks import in_child, on_two_cores
from .node_tests import CPU, collect, open_bare

OUTCOMES = ANSWERED, REFUSED, TOO_LARGE, CRASHED, UNSTABLE, WRONG = (
    "one answer",
    "an error",
    "over 3 s or 300 MB",
    "a crash",
    "two answers",
    "not the CPU provider's answer",
)
TUNING = Tuning(SessionConfig(session_options={"enable_cpu_mem_arena": False}))
SECONDS, SPARE_BYTES, MARGIN = 3, 300 << 20, 4096


def outcomes_of(requests, make_judge):
    """Each request's outcome. After a crash, a new process goes on with the next."""
    found = mmap.mmap(-1, len(requests))

    def work():
        judge = make_judge()
        for index in range(found.find(b"\0", 0), len(requests)):
            signal.alarm(SECONDS)
            try:
                outcome = judge(requests[index])
            except (MemoryError, OutOfMemory):
                outcome = TOO_LARGE
            found[index] = 1 + OUTCOMES.index(outcome)

    while found.find(b"\0", 0) >= 0:
        if ended_by := in_child(work, SPARE_BYTES):
            outcome = TOO_LARGE if ended_by == signal.SIGALRM else CRASHED
            found[found.find(b"\0", 0)] = 1 + OUTCOMES.index(outcome)
    return [OUTCOMES[number - 1] for number in found[:]]


def surrounded(array, fill):
    """A copy, in the middle of memory that is filled too."""
    if array.dtype.hasobject:
        return array
    memory = np.full(array.nbytes + 2 * MARGIN, ~fill & 0xFF, np.uint8)
    copy = memory[MARGIN:-MARGIN].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def twice(run, inputs, *refusals):
    """The outcome, and the outputs if there are any."""
    answers = []
    for fill in FILLS:
        feed = {name: surrounded(array, fill) for name, array in inputs.items()}
        with contextlib.suppress(*refusals), memory_filled_with(fill):
            answers.append(run(feed))
    if not answers:
        return REFUSED, None
    is_stable = len(answers) == len(FILLS) and are_close(*answers)
    return ANSWERED if is_stable else UNSTABLE, answers[0]


def are_close(expected, got):
    for wanted, found in zip(expected, got, strict=True):
        if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
            return False
        if wanted.dtype.kind != "f":
            if not np.array_equal(wanted, found):
                return False
            continue
        relative = 1e-2 if wanted.dtype == np.float16 else 1e-3
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        absolute = relative * min(max(largest, 0.01), 1e3)
        if not np.allclose(found, wanted, relative, absolute, equal_nan=True):
            return False
    return True


def bare_judge(model):
    try:
        session = open_bare(model, CPU)
    except Exception:
        return lambda _: REFUSED
    return lambda inputs: twice(lambda x: session.run(None, x), inputs, Exception)[0]


def verified(model, folder):
    """The plan, or None if the model cannot be served."""

    def forked(function, folder, *_):
        return -in_child(lambda: child.answer(function, folder)), ""

    job = Inspection(VerifyRequest(graphs.save(folder, model), TUNING))
    with contextlib.suppress(LoadError), mock.patch.object(child, "run_child", forked):
        return verify(job, folder).plan


def our_judge(plan, folder):
    """With default settings, and on the CPU provider alone."""
    logger.disabled = True
    if plan is None:
        return lambda _: REFUSED
    try:
        runners = [
            Runner("m", plan, replace(TUNING, use_openvino=on), Workspace(folder))
            for on in (False, True)
        ]
    except LoadError:
        return lambda _: REFUSED

    def answer(runner, inputs):
        plan.signature.check(inputs, "m")
        outputs = runner.run(0, inputs).outputs
        return [outputs[spec.name] for spec in plan.signature.outputs]

    def judge(inputs):
        (on_cpu, expected), (outcome, got) = (
            twice(partial(answer, runner), inputs, InvalidRequest) for runner in runners
        )
        if UNSTABLE in (on_cpu, outcome):
            return UNSTABLE
        if outcome == ANSWERED and (on_cpu == REFUSED or not are_close(expected, got)):
            return WRONG
        return outcome

    return judge


def search(example):
    """For each request: its description, and its outcomes when bare and with us."""
    rows = []
    for cases in around(*example):
        requests = list(cases.requests.values())
        bare = outcomes_of(requests, partial(bare_judge, cases.model))
        if set(bare) == {REFUSED}:
            continue
        with tempfile.TemporaryDirectory() as name:
            plan = verified(cases.model, Path(name))
            ours = outcomes_of(requests, partial(our_judge, plan, Path(name)))
        rows += [
            (cases.operator, f"{cases.name}: {description}", theirs, own)
            for description, theirs, own in zip(cases.requests, bare, ours, strict=True)
        ]
    return rows


def run(options):
    found = [e for e in examples(collect()) if re.search(options.only, e[0])]
    rows = [row for rows in on_two_cores(search, found) for row in rows]
    faults = defaultdict(list)
    for operator, description, _, own in sorted(rows):
        if own in (CRASHED, UNSTABLE, WRONG):
            faults[operator, own].append(description)
    for (operator, outcome), descriptions in faults.items():
        print(f"{operator}: {outcome}, {len(descriptions)} times: {descriptions[:3]}")
    print(f"{len(rows):,} requests to {len({row[0] for row in rows})} operators\n")
    print("| Outcome | Bare CPU provider | This runtime |\n|---|--:|--:|")
    theirs, ours = (Counter(row[column] for row in rows) for column in (2, 3))
    for outcome in OUTCOMES:
        print(f"| {outcome} | {theirs[outcome]:,} | {ours[outcome]:,} |")
    unsafe = {row[0] for row in rows if row[2] in (CRASHED, UNSTABLE)}
    print(f"\nunsafe on the bare provider: {len(unsafe)} operators, {sorted(unsafe)}")
    print(f"wrong: {sum(map(len, faults.values()))}")
    return bool(rows) and not faults
