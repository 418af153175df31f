"""Exports real models, serves them without settings, and checks their answers."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from openai import OpenAI

from mlserver_onnx_openvino.core.messages import OPENVINO
from mlserver_onnx_openvino.tasks.registry import TASKS
from tests.support import exports, speech
from tests.support.server import PROJECT, Server

from . import speculation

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
# These are compared in the second environment.
FURTHER = {
    "whisper-tiny": ("openai/whisper-tiny", "speech_recognition"),
    "ner": ("dslim/bert-base-NER", "token_classification"),
    "squad": ("distilbert/distilbert-base-cased-distilled-squad", "question_answering"),
    "mnli": ("facebook/bart-large-mnli", "zero_shot_classification"),
    "dinov2": ("facebook/dinov2-small", "image_embedding"),
    "detr": ("facebook/detr-resnet-50", "object_detection"),
}
# Optimum takes a cross-encoder for a task that it cannot export.
RERANK_OPTIONS = ["--task", "text-classification", "--library-name", "transformers"]


def main():
    parser = argparse.ArgumentParser(prog="make verify-examples", description=__doc__)
    parser.add_argument(
        "environment", type=Path, help="one with examples/requirements.txt"
    )
    parser.add_argument("timm_environment", type=Path, help="one with timm and Piper")
    parser.add_argument("--folder", type=Path, default=exports.FOLDER)
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    options = parser.parse_args()
    os.environ.update(exports.NO_TELEMETRY)
    root, codes = options.folder.absolute(), []
    for table, environment, script in (
        (EXPORTS, options.environment, "originals.py"),
        (FURTHER, options.timm_environment, "further_originals.py"),
    ):
        if models := {n: m for n, m in table.items() if re.search(options.only, n)}:
            for name, (source, task) in models.items():
                export(environment, source, task, root / name)
            python, path = (
                environment.absolute() / "bin/python",
                Path(__file__).with_name(script),
            )
            codes.append(compare(root, models, [python, path]))
    if re.search(options.only, "smollm2-int8"):
        speculation.check(root)
    sys.exit(any(codes))


def export(environment, source, task, folder):
    wanted = next(iter(TASKS[task].exports.values()), "feature-extraction")
    options = (
        ["--task", wanted]
        if folder.name in FURTHER
        else RERANK_OPTIONS * (task == "rerank")
    )
    exports.export(environment, source, folder, *options)
    if task == "text_embedding":
        # The export leaves out the file that says where texts are cut.
        hf_hub_download(source, "sentence_bert_config.json", local_dir=folder)
    if task == "speech_recognition":
        speech.spoken(environment, exports.SPEECH)


def compare(root, models, command):
    """Returns the exit code of the script that knows the originals."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in models:
            Path(scratch, name).symlink_to(root / name)
        with Server(
            scratch, openvino_frontends=None, openvino_cache_dir=None
        ) as server:
            server.wait(seconds=900)
            for name, (_, task) in models.items():
                facts = server.get(f"/v2/models/{name}").json()["parameters"]
                assert facts.get("task") == task, f"{name}: {facts}"
                assert facts["provider"] == OPENVINO or facts.get("provider_reason"), (
                    f"{name}: {facts}"
                )
            if "whisper-tiny" in models:
                transcribe_with_openai(server)
            arguments = [",".join([name, *model]) for name, model in models.items()]
            variables = os.environ | {"PYTHONPATH": str(PROJECT)}
            return subprocess.call([*command, server.url, *arguments], env=variables)


def transcribe_with_openai(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        file = exports.SPEECH / "short.wav"
        text = client.audio.transcriptions.create(model="whisper-tiny", file=file).text
    assert "library on the market square" in text.lower(), text
    print(f"the openai client hears: {text}")


if __name__ == "__main__":
    main()
