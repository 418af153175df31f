"""From a language model's name to its first answer, beside llama.cpp.

Both start from the hub's cache. The download is not measured.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from mlserver_onnx_openvino.core.resources import available_cpus
from tests.support.exports import NO_TELEMETRY
from tests.support.footprint import Footprint, serve
from tests.support.server import Server, free_ports

from .generators import LLAMA

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
# The most that each figure may be.
MAX_MEMORY = 3e9
MAX_DISK = 4e9
MAX_FIRST_START = 1.5
MAX_LATER_START = 2.0
MAX_F32_MEMORY = 1.3


class Start(NamedTuple):
    seconds: float
    memory: int
    disk: int


def until_answered(server: Server, health: str, home: Path, model: str) -> Start:
    started = time.monotonic()
    with server, Footprint(server.process.pid, home, server.scratch) as peak:
        server.wait(health, seconds=1800)
        reply = server.post("/v1/chat/completions", json=CHAT | {"model": model})
        reply.raise_for_status()
        seconds = time.monotonic() - started
    return Start(seconds, peak.memory, peak.disk)


def start_ours(home: Path, model: str, *options: str) -> Start:
    return until_answered(serve(home, model, *options), "/v2/health/ready", home, model)


def start_llama_cpp(home: Path) -> Start:
    ports = free_ports(3)
    command = [LLAMA / "build/bin/llama-server", "--model", home / "model.gguf"]
    command += ["--threads", str(available_cpus()), "--offline"]
    command += ["--host", "127.0.0.1", "--port", str(ports[0])]
    server = Server(None, command=command, ports=ports)
    return until_answered(server, "/health", home, "model")


def convert_for_llama_cpp(environment: Path, snapshot: str, home: Path) -> Start:
    command = [environment / "bin/python", LLAMA / "convert_hf_to_gguf.py", snapshot]
    command += ["--outtype", "q8_0", "--outfile", home / "model.gguf"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    started = time.monotonic()
    process = subprocess.Popen(command, env=os.environ | NO_TELEMETRY, **quiet)
    with Footprint(process.pid, home) as peak:
        assert process.wait() == 0, "llama.cpp's conversion has failed"
    return Start(time.monotonic() - started, peak.memory, peak.disk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with transformers")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="of the later starts")
    options = parser.parse_args()
    model = options.model
    snapshot = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    # Whichever goes first would otherwise read the weights from the disk for both.
    for shard in Path(snapshot).glob("*.safetensors"):
        with shard.open("rb") as file:
            while file.read(1 << 24):
                pass
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        first = start_ours(Path(ours), model, "--weights", "int8")
        conversion = convert_for_llama_cpp(options.environment, snapshot, Path(theirs))
        their_first = start_llama_cpp(Path(theirs))
        later = [
            (
                start_ours(Path(ours), model, "--weights", "int8"),
                start_llama_cpp(Path(theirs)),
            )
            for _ in range(options.rounds)
        ]
    with tempfile.TemporaryDirectory() as home:
        in_f32 = start_ours(Path(home), model)
        (data,) = Path(home, "assets").rglob("*.onnx_data")
        f32_ratio = in_f32.memory / data.stat().st_size

    memory = max(first.memory, *(start.memory for start, _ in later))
    their_memory = max(conversion.memory, their_first.memory)
    their_seconds = conversion.seconds + their_first.seconds
    first_ratio = first.seconds / their_seconds
    later_ratio = statistics.median(a.seconds / b.seconds for a, b in later)
    our_later, their_later = (
        statistics.median(start.seconds for start in starts)
        for starts in zip(*later, strict=True)
    )
    rows = [
        (
            "Peak memory",
            f"{memory / 1e9:.1f} GB",
            f"{their_memory / 1e9:.1f} GB",
            memory <= MAX_MEMORY,
        ),
        (
            "Peak disk",
            f"{first.disk / 1e9:.1f} GB",
            f"{conversion.disk / 1e9:.1f} GB",
            first.disk <= MAX_DISK,
        ),
        (
            "First start",
            f"{first.seconds:.0f} s, {first_ratio:.2f}x",
            f"{their_seconds:.0f} s",
            first_ratio <= MAX_FIRST_START,
        ),
        (
            "Later starts",
            f"{our_later:.1f} s, {later_ratio:.2f}x",
            f"{their_later:.1f} s",
            later_ratio <= MAX_LATER_START,
        ),
        (
            "Peak memory in f32",
            f"{in_f32.memory / 1e9:.1f} GB, {f32_ratio:.2f}x its weights",
            "",
            f32_ratio <= MAX_F32_MEMORY,
        ),
    ]
    print(f"| {model} | Ours, int8 | llama.cpp, Q8_0 |", "|---|--:|--:|", sep="\n")
    for *cells, _ in rows:
        print(f"| {' | '.join(cells)} |")
    missed = [title for title, *_, is_met in rows if not is_met]
    print(f"\nOver the ceiling: {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
