"""Texts a second on /v1/embeddings, beside Infinity if it is given."""

import argparse
import contextlib
import itertools
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
from huggingface_hub import hf_hub_download, snapshot_download

from tests.support.server import Server, free_ports

from .workloads import MINILM

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
# The texts in a request, and the clients.
ROWS = [(1, 16), (32, 4), (256, 1)]
FLOOR = 2
MOST_MB_FOR_1000 = 400


def sentences(count: int) -> list[str]:
    """From Python's own manual, which has a natural mix of lengths."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = list(dict.fromkeys(re.split(r"(?<=[.!?]) ", text)))
    return random.Random(0).sample(found, count)


def fitting_sentences(count: int) -> list[str]:
    """Leaves out those that may have more tokens than MiniLM takes."""
    return [text for text in sentences(2 * count) if len(text) < 255][:count]


def start_ours(root: Path) -> Server:
    """The hub's files, and no settings."""
    snapshot_download(SOURCE, local_dir=root / "m", allow_patterns="*.json")
    (root / "m/model.onnx").symlink_to(hf_hub_download(MINILM, "onnx/model.onnx"))
    return Server(root, openvino_poll_seconds=None)


def start_infinity(environment: Path) -> Server:
    ports = free_ports(3)
    command = [
        *(environment.absolute() / "bin/infinity_emb", "v2", "--model-id", SOURCE),
        *("--served-model-name", "m", "--engine", "torch", "--device", "cpu"),
        *("--no-bettertransformer", "--host", "127.0.0.1", "--port", str(ports[0])),
        *("--url-prefix", "/v1", "--log-level", "warning"),
    ]
    quiet = {
        "DO_NOT_TRACK": "1",
        "INFINITY_ANONYMOUS_USAGE_STATS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return Server(".", command=command, env=quiet, ports=ports)


def embed(server: Server, texts: list[str]) -> list[list[float]]:
    reply = server.post("/v1/embeddings", json={"model": "m", "input": texts})
    reply.raise_for_status()
    return [entry["embedding"] for entry in reply.json()["data"]]


def rate(server: Server, texts: list[str], size: int, clients: int) -> float:
    groups = [texts[start : start + size] for start in range(0, len(texts), size)]
    started = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(embed, itertools.repeat(server), groups))
    return len(texts) / (time.monotonic() - started)


def memory_mb(server: Server) -> float:
    processes = [psutil.Process(server.process.pid), *server.children()]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def added_mb(server: Server, texts: list[str]) -> float:
    """At the peak, while one request is answered."""
    before = peak = memory_mb(server)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, server, texts)
        while not reply.done():
            peak = max(peak, memory_mb(server))
            time.sleep(0.1)
    reply.result()
    return peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--infinity", type=Path, help="a venv with infinity-emb")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    texts = fitting_sentences(256)
    missed = []
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start_ours(Path(root))).wait()]
        added = added_mb(servers[0], fitting_sentences(1000))
        if options.infinity:
            peer = stack.enter_context(start_infinity(options.infinity))
            servers.append(peer.wait("/health"))
            ours, theirs = (np.array(embed(server, texts)) for server in servers)
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
        print("| Requests | Ours | Infinity | Ratio |\n|---|--:|--:|--:|")
        for size, clients in ROWS:
            rounds = np.zeros((options.rounds, len(servers)))
            for turn, rates in enumerate(rounds):
                for index in sorted(range(len(servers)), reverse=turn % 2):
                    rates[index] = rate(servers[index], texts, size, clients)
            cells = [f"{median:.0f}" for median in np.median(rounds, axis=0)]
            title = (
                f"{size} text{'s' * (size > 1)}, {clients} client{'s' * (clients > 1)}"
            )
            if options.infinity:
                ratio = statistics.median(rounds[:, 0] / rounds[:, 1])
                cells.append(f"{ratio:.2f}x")
                missed += [f"{title} under {FLOOR}x Infinity"] * bool(ratio < FLOOR)
            print(f"| {title} | {' | '.join([*cells, '-', '-'][:3])} |", flush=True)
        memory = [memory_mb(server) for server in servers]
    cells = [f"{size:.0f}" for size in memory]
    print(f"| Memory afterwards, MB | {' | '.join([*cells, '-'][:2])} | |")
    print(f"\n1,000 texts in one request added {added:.0f} MB")
    missed += ["more memory than Infinity"] * (memory[0] > memory[-1])
    missed += [f"over {MOST_MB_FOR_1000} MB for 1,000 texts"] * (
        added > MOST_MB_FOR_1000
    )
    print(f"Floors missed: {', '.join(missed) or 'none of those measured'}")


if __name__ == "__main__":
    main()
