"""Real models, exported with Optimum's command, for the heavier checks."""

import os
import subprocess
import sys

from tests.support.server import MLSERVER, PROJECT

FOLDER = PROJECT / ".cache/examples"
SPEECH = PROJECT / ".cache/speech"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def make_once(folder, command):
    """Runs the command with a new folder as its last word, unless the folder exists."""
    if not folder.exists():
        draft = folder.with_suffix(".tmp")
        print(f"making {folder}", file=sys.stderr)
        variables = os.environ | NO_TELEMETRY
        done = subprocess.run([*command, draft], capture_output=True, env=variables)
        assert not done.returncode, done.stderr[-3000:].decode(errors="replace")
        draft.rename(folder)
    return folder


def export(environment, source, folder, *options):
    """`environment` is a venv with examples/requirements.txt."""
    tool = environment.absolute() / "bin/optimum-cli"
    return make_once(folder, [tool, "export", "onnx", "--model", source, *options])


def whisper(environment, source):
    task = ["--task", "automatic-speech-recognition-with-past"]
    return export(environment, source, FOLDER / source.partition("/")[2], *task)


def pulled(source, name, *options):
    command = [f"{MLSERVER}-onnx-openvino", "pull", source, *options, "--output"]
    return make_once(FOLDER / name, command)


def in_int8(folder):
    command = [f"{MLSERVER}-onnx-openvino", "optimize", folder, "--weights", "int8"]
    command += ["--concurrency", "1", "--output"]
    return make_once(folder.with_name(f"{folder.name}-int8"), command)


def for_ctranslate2(environment, source):
    """A Whisper model for faster-whisper. `environment` has ctranslate2 too."""
    tool = environment.absolute() / "bin/ct2-transformers-converter"
    command = [
        tool,
        "--model",
        source,
        "--copy_files",
        "tokenizer.json",
        "--output_dir",
    ]
    return make_once(PROJECT / ".cache/ctranslate2" / source.partition("/")[2], command)
