"""Compares decoders that were built from safetensors with transformers' logits."""

import argparse
import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mlserver_onnx_openvino.cli.measure.serving import Overrides, Verified
from mlserver_onnx_openvino.cli.measure.target import find_model
from mlserver_onnx_openvino.cli.optimize.next_tokens import decoder_of
from mlserver_onnx_openvino.generation.decoder import Prompt
from tests.support import generators

COMMAND = Path(sys.executable).with_name("mlserver-onnx-openvino")
STEPS = 20
# The largest error that each form may have, as a share of the spread of the logits.
LIMITS = {"f32": 2e-4, "int8": 0.1}


def error_of(checkpoint: Path, form: str) -> float:
    """Reads most tokens as a prompt and the rest one by one, as a server does."""
    folder = checkpoint.with_name(f"{checkpoint.name}-{form}")
    command = [COMMAND, "pull", checkpoint, "--output", folder]
    if form != "f32":
        command += ["--weights", form]
    assets = {"HF_ASSETS_CACHE": str(checkpoint.with_name("assets"))}
    subprocess.run(command, env=os.environ | assets, check=True, capture_output=True)
    reference = np.load(checkpoint / "reference.npz")
    tokens = reference["tokens"].tolist()
    target = find_model(folder)
    verified = asyncio.run(Verified.make(target, target.files, Overrides()))
    with contextlib.closing(verified), decoder_of(verified) as decoder:
        layout = decoder.layout
        assert layout.is_in_place if form == "f32" else layout.is_exact
        assert layout.takes_mixed_batches and layout.takes_chunks
        cache, logits = decoder.prefill(Prompt([], tokens[:-STEPS]), True)
        steps = [decoder.step(cache, [token]) for token in tokens[-STEPS:]]
    errors = np.concatenate([logits, *steps]) - reference["logits"]
    size = np.abs(errors).max() if form == "f32" else errors.std()
    return float(size / reference["logits"].std())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with transformers")
    python = parser.parse_args().environment / "bin/python"
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(__file__).with_name("reference.py")
        subprocess.run([python, script, scratch], check=True)
        for checkpoint in sorted(Path(scratch).iterdir()):
            generators.tokenizer().save(str(checkpoint / "tokenizer.json"))
            errors = {form: error_of(checkpoint, form) for form in LIMITS}
            failed += [
                f"{checkpoint.name} {f}" for f in LIMITS if not errors[f] < LIMITS[f]
            ]
            figures = ", ".join(f"{form} {error:.1e}" for form, error in errors.items())
            print(f"{checkpoint.name}: {figures}", flush=True)
    if failed:
        sys.exit(f"Over the limit: {', '.join(failed)}")


if __name__ == "__main__":
    main()
