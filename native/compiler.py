"""Compiles the operators, into one library for each instruction set."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
PACKAGE = SOURCES.parent / "runtime/mlserver_onnx_openvino/native"
# Zig's package has a C++ compiler, so a machine needs none of its own. The library
# runs wherever ONNX Runtime's wheels do.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-linux-gnu.2.28", "-s"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_INSTRUCTION_SETS = {
    "avx2": _AVX2,
    "avx512_vnni": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vnni"],
}
_OPTIONS = [
    *("-std=c++20", "-O3", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fno-math-errno"),
    *("-Wall", "-Wextra", "-Werror"),
    # A compiler that fused operations by itself could round tiles of two sizes
    # differently.
    "-ffp-contract=off",
]


def compile_libraries(compiler: Sequence[str], folder: Path) -> list[Path]:
    sources = sorted(SOURCES.glob("*.cpp"))
    libraries = []
    for name, flags in _INSTRUCTION_SETS.items():
        library = folder / f"operators_{name}.so"
        # A server that has the old file open keeps it.
        library.unlink(missing_ok=True)
        command = [*compiler, *_OPTIONS, *flags, *map(str, sources), "-o", str(library)]
        subprocess.run(command, check=True)
        libraries.append(library)
    return libraries
