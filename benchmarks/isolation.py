"""What a process of its own costs a model, and what a large load costs the others."""

import contextlib
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from tests.support import graphs
from tests.support.server import Server

from . import load
from .workloads import MINILM, RESNET, photo, request, workload

# Two sessions of one graph can differ by several percent, so several pairs of servers
# take part.
PAIRS = 4
ROUNDS = 6
SECONDS = 2
# Six of these make 600 MB.
WIDTH = 5000
LAYERS = 6


def throughput_ratios(
    path: Path, batch: int, body: bytes, headers: dict[str, str], connections: int
) -> list[float]:
    """Isolated over not isolated, for each round."""
    rates: dict[str, list[float]] = {"none": [], "process": []}
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        urls = {}
        for isolation in rates:
            folder = Path(root, isolation, "m")
            graphs.save_settings(folder, {"isolation": isolation}, max_batch_size=batch)
            shutil.copy(path, folder / "model.onnx")
            server = stack.enter_context(Server(folder.parent, openvino_poll_seconds=0))
            urls[isolation] = f"{server.wait().url}/v2/models/m/infer"
        for turn in range(1 + ROUNDS):
            for isolation in sorted(rates, reverse=turn % 2):
                run = load.over_rest(
                    urls[isolation], [(body, headers)], connections, SECONDS
                )
                rates[isolation].append(run.answers / run.seconds)
                time.sleep(0.3)  # The requests that wrk left behind are still running.
    return [a / b for a, b in zip(rates["process"], rates["none"], strict=True)][1:]


def pauses_during_load() -> str:
    random = np.random.default_rng(0)
    weights = {
        f"w{n}": random.random((WIDTH, WIDTH), np.float32) / WIDTH
        for n in range(LAYERS)
    }
    names = ["x", *(f"h{n}" for n in range(1, LAYERS)), "y"]
    nodes = [
        graphs.node("MatMul", f"{names[n]} w{n}", names[n + 1]) for n in range(LAYERS)
    ]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor() as pool:
        graphs.save(Path(root, "quiet"), graphs.adder(1))
        with Server(
            root, openvino_poll_seconds=0, openvino_model_control=True
        ) as server:
            server.wait()
            graphs.save(
                Path(root, "large"), graphs.chain(nodes, ["n", WIDTH], **weights)
            )
            loading = pool.submit(server.post, "/v2/repository/models/large/load")
            live = []
            quiet = []
            while not loading.done():
                live.append(server.get("/v2/health/live"))
                quiet.append(server.post("/v2/models/quiet/generate", json={"x": 1}))
                time.sleep(0.01)
    for reply in [loading.result(), *live, *quiet]:
        reply.raise_for_status()
    slowest = [max(r.elapsed.total_seconds() for r in x) * 1000 for x in (live, quiet)]
    return (
        f"A 600 MB model loaded in {loading.result().elapsed.total_seconds():.1f} s. "
        f"Slowest liveness {slowest[0]:.0f} ms, slowest request {slowest[1]:.0f} ms"
    )


def main() -> None:
    print(pauses_during_load(), end="\n\n", flush=True)
    minilm = Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    text = request("m", "JSON", workload("text").inputs)
    cases = [
        ("MiniLM, 16 connections", minilm, 32, *text, 16),
    ]
    if RESNET.exists():
        picture = request("m", "binary", {"pixel_values": photo()})
        cases.append(("ResNet-50, 4 connections", RESNET, 0, *picture, 4))
    else:
        print("`make resnet` adds a row for ResNet-50\n")
    print("| Model | Throughput when isolated | Quartiles |\n|---|--:|--:|")
    for name, *case in cases:
        ratios = [ratio for _ in range(PAIRS) for ratio in throughput_ratios(*case)]
        low, median, high = statistics.quantiles(ratios)
        print(f"| {name} | {median:.2f}x | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
