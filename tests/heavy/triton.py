"""Runs our checks of a Triton repository on Triton itself, and perf_analyzer on us.

The arguments are a venv with `nvidia-pytriton`, and one with `perf_analyzer`.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.servers import launch_triton
from tests.support import triton_repository
from tests.support.server import PROJECT, Server

MODES = {
    "HTTP": [],
    "gRPC": ["-i", "grpc"],
    "gRPC stream": ["-i", "grpc", "--streaming"],
}


def for_python_backend(root):
    """Triton's wheel has only that backend, so a script runs each version's graph."""
    for config in root.glob("*/config.pbtxt"):
        if triton_repository.ONNX not in (text := config.read_text()):
            continue
        named = re.search(r'default_model_filename: "(.*)"', text)
        text = text.replace(triton_repository.ONNX, 'backend: "python"\n')
        config.write_text(text.replace(named[0], "") if named else text)
        for version in config.parent.glob("[0-9]*"):
            graph = version / (named[1] if named else "model.onnx")
            target = graph / "model.onnx" if graph.is_dir() else graph
            (version / "graph.txt").write_text(str(target))
            shutil.copy(
                Path(__file__).with_name("triton_any_model.py"), version / "model.py"
            )


def run_checks(title, server):
    program = PROJECT / "tests/support/triton_checks.py"
    addresses = {"http": f"127.0.0.1:{server.port}", "grpc": server.grpc_address}
    for module, address in addresses.items():
        command = [sys.executable, "-P", program, f"tritonclient.{module}", address]
        subprocess.run(command, check=True)
        print(f"{title} passes the checks over {module}", flush=True)


def analyse(environment, server, model, title):
    address = server.grpc_address if MODES[title] else f"127.0.0.1:{server.port}"
    (libraries,) = environment.glob("lib/*/site-packages/nvidia/cuda_runtime/lib")
    variables = os.environ | {"LD_LIBRARY_PATH": str(libraries.absolute())}
    command = [
        environment / "bin/perf_analyzer",
        "-m",
        model,
        "-u",
        address,
        "-b",
        "2",
        *MODES[title],
    ]
    command += ["--concurrency-range", "4", "-p", "500", "-s", "100"]
    run = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=variables
    )
    rate = re.search(r"throughput: ([\d.]+) infer/sec", run.stdout)
    counted = re.search(r"Inference count: ([1-9]\d*)", run.stdout)
    assert not run.returncode and rate and counted, run.stdout + run.stderr
    print(f"perf_analyzer on {model} over {title}: {rate[1]} inferences a second")


def main(environment, perf_analyzer):
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = Path(folder, "theirs"), Path(folder, "ours")
        for_python_backend(triton_repository.save(theirs / "models", False))
        with launch_triton(theirs, Path(environment)) as server:
            run_checks("Triton", server.wait())
        with Server(triton_repository.save(ours)) as server:
            run_checks("This runtime", server.wait())
            for model in ("tuned", "diamond"):
                for title in MODES:
                    analyse(Path(perf_analyzer), server, model, title)


if __name__ == "__main__":
    main(*sys.argv[1:])
