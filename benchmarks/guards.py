"""What the guards add to a run, and what verification adds to a load."""

import multiprocessing
import resource
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from mlserver_onnx_openvino.engine.engine import Engine
from mlserver_onnx_openvino.engine.runner import Runner
from mlserver_onnx_openvino.engine.sessions import Session, open_openvino
from mlserver_onnx_openvino.engine.tuning import Tuning
from mlserver_onnx_openvino.engine.workspace import Workspace
from mlserver_onnx_openvino.loading.kinds import Inspection
from mlserver_onnx_openvino.loading.verified import verify
from mlserver_onnx_openvino.verification.request import VerifyRequest

from .workloads import DIGITS, MINILM, RESNET, photo, workload

# Two sessions of one graph can differ in speed by several percent, as their memory lies
# differently. So there are many pairs, and each side is opened first in half of them.
PAIRS = 12
SECONDS = 2


def guard_cost(path: Path, inputs: dict[str, np.ndarray]) -> str:
    """Guarded runs in turn with bare runs of the untouched graph."""
    tuning = Tuning()
    workspace = Workspace()
    costs = []
    plan = verify(Inspection(VerifyRequest(path, tuning)), workspace.path).plan
    untouched = Path(shutil.copy(path, workspace.path / "untouched.onnx"))
    openers = {
        "guarded": lambda: Runner("measured", plan, tuning, workspace),
        "bare": lambda: open_openvino(untouched, tuning.session, 1),
    }
    for pair in range(PAIRS):
        opened = {side: openers[side]() for side in sorted(openers, reverse=pair % 2)}
        costs.append(time_ratio(opened["guarded"], opened["bare"], inputs) - 1)
    placement = opened["guarded"].placement
    diverted = opened["guarded"].run(0, inputs).diverted
    workspace.close()
    return (
        f"{0 if diverted else placement.openvino_nodes} of {placement.total_nodes} | "
        f"{statistics.median(costs):+.1%} ({min(costs):+.1%} to {max(costs):+.1%})"
    )


def time_ratio(guarded: Runner, bare: Session, inputs: dict[str, np.ndarray]) -> float:
    ratios = []
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        first = time.perf_counter()
        guarded.run(0, inputs)
        second = time.perf_counter()
        bare.run(inputs)
        ratios.append((second - first) / (time.perf_counter() - second))
    return statistics.median(ratios)


def load_cost(path: Path, compare: bool) -> str:
    started = time.monotonic()
    tuning = Tuning(threads=2, verify=compare)
    workspace = Workspace()
    plan = verify(Inspection(VerifyRequest(path, tuning)), workspace.path).plan
    Engine("measured", plan, tuning, workspace).close()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    return f"{time.monotonic() - started:.1f} s, {peak:.0f} MB"


def main() -> None:
    def stacked(name: str, rows: int) -> dict[str, np.ndarray]:
        return {k: np.concatenate([a] * rows) for k, a in workload(name).inputs.items()}

    minilm, quantised = (
        Path(hf_hub_download(MINILM, f"onnx/{name}.onnx"))
        for name in ("model", "model_quantized")
    )
    cases = [
        ("digit, 1 row", DIGITS, stacked("digit", 1)),
        ("digit, 32 rows", DIGITS, stacked("digit", 32)),
        ("MiniLM", minilm, stacked("text", 1)),
        ("MiniLM, quantised", quantised, stacked("text", 1)),
    ]
    if RESNET.exists():
        cases.append(("ResNet-50", RESNET, {"pixel_values": photo()}))
    else:
        print("`make resnet` adds a row for ResNet-50\n")
    print("| Model | Nodes on OpenVINO | Guards | Load | Load, `verify: false` |")
    print("|---|--:|--:|--:|--:|")
    # Each load gets a new process, as a process remembers only its highest peak.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, path, inputs in cases:
            loads = [pool.submit(load_cost, path, on).result() for on in (True, False)]
            print(f"| {name} | {guard_cost(path, inputs)} | {' | '.join(loads)} |")


if __name__ == "__main__":
    main()
