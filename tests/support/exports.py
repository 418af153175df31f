"""Real models, exported with Optimum's command, for the heavier checks."""

import os
import subprocess
import sys

from tests.support.server import PROJECT

FOLDER = PROJECT / ".cache/examples"
SPEECH = PROJECT / ".cache/speech"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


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
