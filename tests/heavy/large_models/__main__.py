"""Serves language models of real size: are they right, and do they fit?"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.exports import NO_TELEMETRY
from tests.support.footprint import COMMAND, Footprint, serve

from . import llama_8b

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a year is a leap year.",
    "Translate into French: The ferry leaves at noon, unless the harbour is frozen.",
    "A shop sells pens at 3 for 2 euros. What do 12 pens cost? Explain.",
]
TOKENS = 40
MAX_DIVERGENCE = 0.006
MAX_CONVERSION_MEMORY = 3e9
MAX_8B_MEMORY = 11e9


def chat(server, model, question, tokens):
    request = {"model": model, "messages": [{"role": "user", "content": question}]}
    request |= {"max_tokens": tokens, "temperature": 0}
    reply = server.http.post(f"{server.url}/v1/chat/completions", json=request)
    reply.raise_for_status()
    return reply.json()


def greedy_texts(environment, home):
    script = Path(__file__).with_name("greedy.py")
    command = [environment / "bin/python", script, MODEL, str(TOKENS), *QUESTIONS]
    expected = json.loads(
        subprocess.check_output(command, env=os.environ | NO_TELEMETRY)
    )
    with serve(home, MODEL) as server:
        server.wait(seconds=1800)
        replies = [chat(server, MODEL, question, TOKENS) for question in QUESTIONS]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    same = sum(a == b for a, b in zip(texts, expected, strict=True))
    print(f"{MODEL} in f32: {same} of {len(texts)} greedy texts equal transformers'")
    return texts == expected


def divergence(_, home):
    command = [COMMAND, "optimize", MODEL, "--weights", "int8", "--json"]
    command += ["--output", home / "int8"]
    variables = os.environ | {"HF_ASSETS_CACHE": str(home / "assets")}
    started = time.monotonic()
    with (
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process,
        Footprint(process.pid) as peak,
    ):
        report = json.load(process.stdout)
    kl = report["winner"]["agreement"]["kl_divergence"]
    print(
        f"{MODEL} in int8: KL {kl:.4f}. `optimize` took "
        f"{time.monotonic() - started:.0f} s and {peak.memory / 1e9:.1f} GB"
    )
    return kl < MAX_DIVERGENCE and peak.memory < MAX_CONVERSION_MEMORY


def llama_8b_fits(_, home):
    folder = llama_8b.write(home / "llama-8b")
    started = time.monotonic()
    with (
        serve(home, folder, "--weights", "int8") as server,
        Footprint(server.process.pid) as peak,
    ):
        server.wait(seconds=3600)
        tokens = chat(server, folder.name, "Hello", 8)["usage"]["completion_tokens"]
    print(
        f"Llama-3-8B's shape in int8: {tokens} tokens after "
        f"{time.monotonic() - started:.0f} s, at a peak of {peak.memory / 1e9:.1f} GB"
    )
    return tokens == 8 and peak.memory < MAX_8B_MEMORY


# The checks of one part share their conversions.
PARTS = {"1.7b": [greedy_texts, divergence], "8b": [llama_8b_fits]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with transformers")
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    failed = []
    for part in [options.only] if options.only else PARTS:
        with tempfile.TemporaryDirectory() as home:
            for check in PARTS[part]:
                if not check(options.environment, Path(home)):
                    failed.append(check.__name__)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
