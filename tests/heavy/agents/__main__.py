"""Serves real models, and drives agent frameworks and other servers' clients."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import exports
from tests.support.server import Server

HERE = Path(__file__).parent
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
AS_RANKER = ("--task", "text-classification", "--library-name", "transformers")


def main():
    parser = argparse.ArgumentParser(prog="make test-agents", description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with Optimum")
    parser.add_argument("frameworks", type=Path, help="a venv with the clients")
    parser.add_argument("--model", type=Path, help="the folder of another chat model")
    options = parser.parse_args()
    smol = (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "smollm2-1.7b-int8",
        "--weights",
        "int8",
    )
    models = {
        "chat": options.model or exports.pulled(*smol),
        "embedder": exports.pulled("Xenova/all-MiniLM-L6-v2", "pulled-minilm"),
        "ranker": exports.export(
            options.environment, RANKER, exports.FOLDER / "ranker", *AS_RANKER
        ),
    }
    python = options.frameworks.absolute() / "bin/python"
    # Otherwise litellm would download its table of prices.
    variables = (
        os.environ | exports.NO_TELEMETRY | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    )
    with tempfile.TemporaryDirectory() as root:
        for name, folder in models.items():
            Path(root, name).symlink_to(folder.absolute())
        with Server(root) as server:
            server.wait(seconds=600)
            codes = [
                subprocess.call([python, HERE / script, server.url], env=variables)
                for script in ("frameworks.py", "clients.py")
            ]
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
