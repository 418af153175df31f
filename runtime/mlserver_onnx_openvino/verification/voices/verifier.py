"""Verifies a voice on a request without noise.

Generated requests would not do: its speech is random, and a large `scales` would make
it hours long.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...config.hub.piper import voice_inputs
from ...core.tensors import Tensors
from ...engine.plan import CPU_GRAPH, ExecutionPlan, Sample
from ...engine.sessions import RunFailure, open_cpu
from ...graph import storage
from ...native.library import instruction_set_for
from ..preparation import prepare
from ..request import VerifyRequest, expect_cpu_crash
from .convolutions import replace_convolutions

_NATIVE_GRAPH = "native.onnx"
# In every voice's table, these are the start, letters with padding, and the end.
_PHONEME_IDS = [1, 0, *(n for letter in range(14, 30) for n in (letter, 0)), 2]
# Rounding moves a sample by about a hundredth of this share of the loudest one.
_TOLERANCE = 1e-3
_REASON = "OpenVINO cannot compile a voice, in which values decide the ranks of tensors"


def verify_voice(
    request: VerifyRequest, folder: Path, stored: storage.StoredModel
) -> ExecutionPlan:
    """Raises `RunFailure` if the graph does not run as a voice."""
    tuning = request.tuning
    plan = prepare(stored, folder, tuning.session).plan
    expect_cpu_crash(request, folder)
    inputs = voice_inputs(plan.signature, _PHONEME_IDS, (0, 1, 0), 0)
    expected = open_cpu(folder / CPU_GRAPH, tuning.session, tuning.threads).run(inputs)
    plan.samples = [Sample(inputs, expected)]
    plan.unbounded_reason = "its phonemes decide how long its speech is"
    plan.cpu_reason = _REASON if tuning.use_openvino else None
    # A caller waits for the first sentence, however busy the last request has been.
    plan.pools_threads = True
    # ONNX Runtime would keep a plan for each length of a sentence.
    plan.session_options = {"enable_mem_pattern": False}
    instruction_set = instruction_set_for(tuning.native_operators)
    native = folder / _NATIVE_GRAPH
    if instruction_set and replace_convolutions(folder / CPU_GRAPH, native):
        config = replace(tuning.session, native_operators=instruction_set)
        try:
            problem = _difference(expected, open_cpu(native, config, 1).run(inputs))
        except RunFailure as failure:
            problem = str(failure)
        if problem:
            plan.warnings.append(f"it does not use our native operators: {problem}")
        else:
            native.replace(folder / CPU_GRAPH)
            plan.native_operators = instruction_set
    storage.compact([folder / CPU_GRAPH], folder)
    return plan


def _difference(expected: Tensors, actual: Tensors) -> str | None:
    for name, values in expected.items():
        allowed = _TOLERANCE * np.abs(values).max(initial=0)
        if values.shape != actual[name].shape or not np.allclose(
            actual[name], values, 0, allowed
        ):
            return f"they change its output {name!r}"
    return None
