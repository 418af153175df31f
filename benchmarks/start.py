"""The time from a start to readiness, beside stock MLServer with a bare session."""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support import exports, graphs
from tests.support.server import Server

from .servers import PEERS

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet": "microsoft/resnet-50",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# The most that each may take, as a multiple of stock's time.
CEILINGS = {"with the cache": 1.3, "without": 3.0}


def seconds_to_ready(folder: Path, path: str, **settings: object) -> float:
    started = time.monotonic()
    with Server(
        folder, openvino_poll_seconds=None, openvino_frontends=None, **settings
    ) as server:
        server.wait(path)
        return time.monotonic() - started


def measure(export: Path, rounds: int) -> dict[str, list[float]]:
    """Each round starts with an empty cache, which its first start of ours fills."""
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        stock = Path(scratch, "stock")
        cache = Path(scratch, "cache")
        uri = {"uri": str(export / "model.onnx")}
        graphs.save_settings(stock, None, uri, implementation="stock_runtime.Stock")
        shutil.copy(PEERS / "stock_runtime.py", stock)
        for _ in range(rounds):
            found["stock"].append(
                seconds_to_ready(
                    stock,
                    "/v2/models/stock/ready",
                    model_repository_implementation=None,
                )
            )
            shutil.rmtree(cache, ignore_errors=True)
            for name in ("without", "with the cache"):
                found[name].append(
                    seconds_to_ready(
                        export, "/v2/health/ready", openvino_cache_dir=str(cache)
                    )
                )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with Optimum")
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    missed = []
    print(
        f"| Model | Stock | Ours {' | '.join(CEILINGS)} |",
        "|---|--:|--:|--:|",
        sep="\n",
    )
    for name in [options.only] if options.only else MODELS:
        export = exports.FOLDER / name
        exports.export(options.environment, MODELS[name], export)
        found = measure(export, options.rounds)
        cells = [name, f"{statistics.median(found['stock']):.1f} s"]
        for case, ceiling in CEILINGS.items():
            pairs = zip(found[case], found["stock"], strict=True)
            ratio = statistics.median(ours / theirs for ours, theirs in pairs)
            cells.append(f"{statistics.median(found[case]):.1f} s, {ratio:.2f}x")
            missed += [f"{name} {case}"] * (ratio > ceiling)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nOver the ceiling: {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
