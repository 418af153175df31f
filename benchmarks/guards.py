"""What the guards add to a run, and what verification adds to a load."""

import multiprocessing
import resource
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from mlserver_onnx_openvino.engine.sessions import open_openvino
from mlserver_onnx_openvino.engine.tuning import Tuning
from mlserver_onnx_openvino.verification.launcher import open_engine
from tests.support.server import PROJECT

from .workloads import DIGITS, MINILM, photo, workload

RESNET = PROJECT / "models/resnet/1/model.onnx"
SECONDS = 10


def guard_cost(path: Path, inputs: dict[str, np.ndarray]) -> str:
    """Guarded runs in turn with bare runs of the untouched graph."""
    engine, tuning = open_engine("measured", path, Tuning()), Tuning()
    with tempfile.TemporaryDirectory() as folder:
        bare = open_openvino(Path(shutil.copy(path, folder)), tuning.session, 1)
    ratios, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        first = time.perf_counter()
        answer = engine.runner.run(0, inputs)
        second = time.perf_counter()
        bare.run(inputs)
        ratios.append((second - first) / (time.perf_counter() - second))
    placement = engine.runner.placement
    engine.close()
    nodes = 0 if answer.diverted else placement.openvino_nodes
    return f"{nodes} of {placement.total_nodes} | {statistics.median(ratios) - 1:+.1%}"


def load_cost(path: Path, verify: bool) -> str:
    started = time.monotonic()
    open_engine("measured", path, Tuning(threads=2, verify=verify)).close()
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
