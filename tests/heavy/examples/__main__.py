"""Exports real models, serves them without settings, and checks their answers."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support import exports
from tests.support.server import Server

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
    "t5": (exports.T5, "text_generation"),
    "smollm2": (exports.SMOL, "text_generation"),
}
# Optimum takes a cross-encoder for a task that it cannot export.
RERANK_OPTIONS = ["--task", "text-classification", "--library-name", "transformers"]


def main():
    parser = argparse.ArgumentParser(prog="make verify-examples", description=__doc__)
    parser.add_argument(
        "environment", type=Path, help="one with examples/requirements.txt"
    )
    parser.add_argument("--folder", type=Path, default=exports.FOLDER)
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    options = parser.parse_args()
    os.environ.update(exports.NO_TELEMETRY)
    tools, root = options.environment.absolute() / "bin", options.folder.absolute()
    models = {n: m for n, m in EXPORTS.items() if re.search(options.only, n)}
    for name, (source, task) in models.items():
        extra = RERANK_OPTIONS * (task == "rerank")
        folder = exports.export(options.environment, source, root / name, *extra)
        if task == "text_embedding":
            # The export leaves out the file that says where texts are cut.
            hf_hub_download(source, "sentence_bert_config.json", local_dir=folder)
    with Server(root) as server:
        server.wait(seconds=600)
        for name, (_, task) in models.items():
            facts = server.get(f"/v2/models/{name}").json()["parameters"]
            assert facts.get("task") == task, f"{name}: {facts}"
            assert facts["provider"] == OPENVINO or facts.get("provider_reason"), (
                f"{name}: {facts}"
            )
        arguments = [",".join([name, *model]) for name, model in models.items()]
        script = Path(__file__).with_name("originals.py")
        sys.exit(subprocess.call([tools / "python", script, server.url, *arguments]))


if __name__ == "__main__":
    main()
