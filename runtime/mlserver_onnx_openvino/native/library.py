"""Finds the build of our operators that this CPU can run."""

from pathlib import Path

from ..core.resources import cpu_flags

DOMAIN = "mlserver_onnx_openvino"
MATMUL = "QuantizedMatMul"
HALF_MATMUL = "HalfMatMul"
CONVOLUTION = "Conv1d"
ATTENTION = "PagedInt8Attention"

_AVX2 = {"avx2", "fma", "f16c"}
# The flags that Linux shows for each instruction set. The fastest set is first.
_FLAGS = {
    "avx512_vnni": _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512_vnni"},
    "avx2": _AVX2,
}


def library_path(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"operators_{instruction_set}.so")


def instruction_sets() -> list[str]:
    """Returns those that the CPU has, and that are installed. The fastest is first."""
    flags = set(cpu_flags())
    return [
        name
        for name, needed in _FLAGS.items()
        if needed <= flags and library_path(name).exists()
    ]


def instruction_set_for(setting: bool | str) -> str | None:
    """Returns the one that the setting `native_operators` leads to, if any."""
    return next((s for s in instruction_sets() if setting in (True, s)), None)
