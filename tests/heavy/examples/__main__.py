"""Exports real models, serves them without settings, and checks their answers."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support.server import PROJECT, Server

# Each one's source, and the task that the server has to find.
EXPORTS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "text_embedding"),
    "e5": ("intfloat/e5-small-v2", "text_embedding"),
    "ms-marco": ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text_classification",
    ),
    "resnet": ("microsoft/resnet-50", "image_classification"),
}
# These are made by examples/NAME/prepare.py.
PREPARED = {"summaries": ("google-t5/t5-small", "text_to_text")}
# Optimum takes a cross-encoder for a task that it cannot export.
RERANK_OPTIONS = ["--task", "text-classification", "--library-name", "transformers"]
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def main():
    parser = argparse.ArgumentParser(prog="make verify-examples", description=__doc__)
    parser.add_argument(
        "environment", type=Path, help="one with examples/requirements.txt"
    )
    parser.add_argument("--folder", type=Path, default=PROJECT / ".cache/examples")
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    options = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    tools, root = options.environment.absolute() / "bin", options.folder.absolute()
    models = {
        n: m for n, m in (EXPORTS | PREPARED).items() if re.search(options.only, n)
    }
    for name, (source, task) in models.items():
        if (root / name).exists():
            continue
        if name in PREPARED:
            script = PROJECT / "examples" / name / "prepare.py"
            subprocess.run([sys.executable, script, root], check=True)
        else:
            draft = root / f"{name}.tmp"
            command = [
                tools / "optimum-cli",
                "export",
                "onnx",
                "--model",
                source,
                draft,
            ]
            subprocess.run(command + RERANK_OPTIONS * (task == "rerank"), check=True)
            if task == "text_embedding":
                # The export leaves out the file that says where texts are cut.
                hf_hub_download(source, "sentence_bert_config.json", local_dir=draft)
            draft.rename(root / name)
    with Server(root) as server:
        server.wait()
        for name, (_, task) in models.items():
            facts = server.get(f"/v2/models/{name}").json()["parameters"]
            assert facts.get("task") == task, f"{name}: {facts}"
        arguments = [",".join([name, *model]) for name, model in models.items()]
        script = Path(__file__).with_name("originals.py")
        sys.exit(subprocess.call([tools / "python", script, server.url, *arguments]))


if __name__ == "__main__":
    main()
