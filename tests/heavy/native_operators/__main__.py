"""Checks our operators with sanitizers, and our declarations with the real header."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from native.compiler import SOURCES, compile_libraries
from tests.support.server import PROJECT

SANITIZED = ["g++", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# GCC 12 finds these in its own header of intrinsics.
SANITIZED += ["-Wno-maybe-uninitialized", "-Wno-uninitialized"]


def check_declarations(installation):
    (header,) = installation.rglob("onnxruntime_c_api.h")
    source = Path(__file__).with_name("declarations.cpp")
    command = ["g++", "-std=c++20", "-fsyntax-only", "-I", header.parent, "-I", SOURCES]
    subprocess.run([*command, source], check=True)
    print("Our declarations match ONNX Runtime's header.")


def run_sanitized_tests():
    # The sanitizer must be loaded first, and must find the function that throws.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    with tempfile.TemporaryDirectory() as folder:
        compile_libraries(SANITIZED, Path(folder))
        variables = {
            "TEST_NATIVE_LIBRARIES": folder,
            "LD_PRELOAD": " ".join(preloaded),
            # Python frees little at its exit, and the operators allocate nothing in a
            # run.
            "ASAN_OPTIONS": "detect_leaks=0",
        }
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--capture=sys",
            "tests/native",
        ]
        subprocess.run(command, env=os.environ | variables, cwd=PROJECT, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnxruntime", type=Path, help="a folder with its C header")
    check_declarations(parser.parse_args().onnxruntime)
    run_sanitized_tests()


if __name__ == "__main__":
    main()
