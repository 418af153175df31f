"""ONNX's own node test cases, sent to a real server and run on the bare providers."""

import mmap
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from tests.support import v2

from . import servers
from .forks import in_child, on_two_cores

OPENVINO, CPU = "OpenVINOExecutionProvider", "CPUExecutionProvider"
ON_OPENVINO, ON_CPU = "right, on OpenVINO", "right, on the CPU provider"
REFUSED, CRASHED, WRONG = "an error", "a crash", "silently wrong"
NEWEST_IR = 11


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        return None
    array = np.asarray(value)
    if array.dtype.kind in "OU":
        items = [i.encode() if isinstance(i, str) else i for i in array.flat]
        return np.array(items, object).reshape(array.shape)
    return array if array.dtype in map(v2.dtype_of, v2.DATATYPES) else None


class Case:
    def __init__(self, case):
        self.name, self.model, self.tolerance = case.name, case.model, case.rtol
        self.model.ir_version = min(self.model.ir_version, NEWEST_IR)
        graph = self.model.graph
        self.inputs, self.outputs = (
            {v.name: as_array(a) for v, a in zip(values, arrays, strict=False)}
            for values, arrays in zip(
                (graph.input, graph.output), case.data_sets[0], strict=True
            )
        )
        self.is_carried = all(
            value.type.HasField("tensor_type")
            for value in [*graph.input, *graph.output]
        ) and all(
            a is not None for a in [*self.inputs.values(), *self.outputs.values()]
        )

    def matches(self, outputs):
        for name, expected in self.outputs.items():
            got = as_array(outputs[name])
            if got.shape != expected.shape or got.dtype != expected.dtype:
                return False
            if expected.dtype.kind == "f":
                if not np.allclose(got, expected, self.tolerance, 1e-5, equal_nan=True):
                    return False
            elif not np.array_equal(got, expected):
                return False
        return True


def collect():
    with warnings.catch_warnings(action="ignore"):
        return [Case(case) for case in collect_testcases(None)]


def with_text(inputs):
    return {
        name: np.vectorize(bytes.decode, [object])(a) if a.dtype.hasobject else a
        for name, a in inputs.items()
    }


def open_bare(model, provider):
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    chosen = provider
    if provider == OPENVINO:
        options.graph_optimization_level = (
            onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        )
        chosen = (provider, {"device_type": "CPU"})
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, [chosen], enable_fallback=False
    )


def run_bare(case, provider):
    try:
        session = open_bare(case.model, provider)
        answers = session.run(None, with_text(case.inputs))
        outputs = dict(zip(case.outputs, answers, strict=True))
    except Exception:
        return REFUSED
    if not case.matches(outputs):
        return WRONG
    parts = session.get_provider_graph_assignment_info()
    return ON_OPENVINO if any(part.ep_name == OPENVINO for part in parts) else ON_CPU


def bare(case):
    """The outcome on the bare OpenVINO provider. None if the CPU provider fails."""
    outcomes, found = (
        [None, CRASHED, REFUSED, WRONG, ON_OPENVINO, ON_CPU],
        mmap.mmap(-1, 1),
    )

    def work():
        if run_bare(case, CPU) == ON_CPU:
            found[0] = outcomes.index(CRASHED)
            found[0] = outcomes.index(run_bare(case, OPENVINO))

    in_child(work)
    return outcomes[found[0]]


def judge(case, served):
    if served.load_error:
        return REFUSED, served.load_error
    reply = served.infer(case.inputs)
    if not reply.ok:
        return REFUSED, reply.text
    if not case.matches(v2.read(reply)):
        return WRONG, ""
    if served.fallbacks():
        return ON_CPU, served.facts().get("fallback_reason", "a guard diverted it")
    return ON_OPENVINO, ""


def run(options):
    cases = [case for case in collect() if re.search(options.only, case.name)]
    print(f"onnx {onnx.__version__} has {len(cases)} cases", flush=True)
    cases = [case for case in cases if case.is_carried]
    before = dict(zip((c.name for c in cases), on_two_cores(bare, cases), strict=True))
    cases = [case for case in cases if before[case.name]]
    print(f"V2 can carry, and the CPU provider passes, {len(cases)}", flush=True)
    after = servers.for_each(cases, judge)
    for name, (outcome, why) in sorted(after.items()):
        if outcome in (WRONG, REFUSED) or (outcome, before[name]) == (
            ON_CPU,
            ON_OPENVINO,
        ):
            print(f"{name}: {outcome} {why[:200]}")
    theirs, ours = Counter(before.values()), Counter(o for o, _ in after.values())
    print("\n| Outcome | Bare OpenVINO provider | This runtime |\n|---|--:|--:|")
    for outcome in (ON_OPENVINO, ON_CPU, REFUSED, CRASHED, WRONG):
        print(f"| {outcome} | {theirs[outcome]} | {ours[outcome]} |")
    right = (ours[ON_OPENVINO] + ours[ON_CPU]) / len(cases)
    stayed = sum(before[name] == after[name][0] == ON_OPENVINO for name in after)
    share = stayed / max(theirs[ON_OPENVINO], 1)
    print(f"\nright: {right:.1%} (floor 99%)")
    print(
        f"still on OpenVINO: {stayed} of {theirs[ON_OPENVINO]}, {share:.1%} (floor 95%)"
    )
    return not ours[WRONG] and right >= 0.99 and share >= 0.95
