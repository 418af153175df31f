"""Tokens a second and time to first token, beside CTranslate2 if that is installed."""

import argparse
import contextlib
import functools
import itertools
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from mlserver_onnx_openvino.core.messages import CPU
from mlserver_onnx_openvino.core.resources import available_cpus
from tests.support import exports, graphs
from tests.support.server import Server

from .bulk_text import sentences
from .servers import PEERS

PROMPT_TOKENS, TOKENS, CALLERS = 48, 64, (1, 8)
CHAT = "<|im_start|>user\nExplain this: {}<|im_end|>\n<|im_start|>assistant\n"
# Each model's source, its prompt, and its floors on OpenVINO for 1 and for 8 callers.
MODELS = {
    "t5": (exports.T5, "summarize: {}", (0.8, 1.1)),
    "smollm2": (exports.SMOL, CHAT, (0.65, 0.9)),
}
FLOORS_ON_THE_FASTER = (0.9, 1.2)
PROVIDERS = {"OpenVINO": {}, "CPU": {"providers": [CPU]}}
PEER = "CTranslate2"


class Round(NamedTuple):
    texts: list[str]
    tokens: int
    seconds: float
    first_token_seconds: list[float]

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


Engine = Callable[[list[str]], Round]


def stream(server: Server, model: str, prompt: str) -> tuple[str, int, float]:
    """The text, its tokens, and the time to the first of them."""
    body = {"model": model, "prompt": prompt, "temperature": 0, "stream": True}
    body |= {"min_tokens": TOKENS, "max_tokens": TOKENS}
    body["stream_options"] = {"include_usage": True}
    started, first, events = time.monotonic(), None, []
    with server.post("/v1/completions", json=body, stream=True) as reply:
        reply.raise_for_status()
        for line in filter(None, reply.iter_lines(None)):
            first = first or time.monotonic() - started
            events.append(line.removeprefix(b"data: "))
    *chunks, last = map(json.loads, events[:-1])
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    return text, last["usage"]["completion_tokens"], first


def call_ours(server: Server, model: str, prompts: list[str]) -> Round:
    started = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(functools.partial(stream, server, model), prompts))
    texts, tokens, firsts = map(list, zip(*replies, strict=True))
    return Round(texts, sum(tokens), time.monotonic() - started, firsts)


@contextlib.contextmanager
def start_ours(export: Path) -> Iterator[dict[str, Engine]]:
    with tempfile.TemporaryDirectory() as root:
        for name, extra in PROVIDERS.items():
            graphs.save_settings(Path(root, name), extra, {"uri": str(export)})
        with Server(root, openvino_poll_seconds=None) as server:
            server.wait(seconds=600)
            yield {n: functools.partial(call_ours, server, n) for n in PROVIDERS}
            assert not server.metric("openvino_fallbacks_total"), server.log


@contextlib.contextmanager
def start_peer(tools: Path, source: str, export: Path) -> Iterator[Engine]:
    converter = [tools / "ct2-transformers-converter", "--quantization", "float32"]
    folder = exports.make_once(
        exports.FOLDER.with_name("ctranslate2") / export.name,
        [*converter, "--model", source, "--force", "--output_dir"],
    )
    command = [tools / "python", PEERS / "ctranslate2_worker.py", folder]
    command += [export / "tokenizer.json", str(available_cpus())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as worker:

        def call(prompts: list[str]) -> Round:
            print(json.dumps([prompts, TOKENS]), file=worker.stdin, flush=True)
            return Round(**json.loads(worker.stdout.readline()))

        yield call


def make_prompts(export: Path, form: str) -> Iterator[str]:
    """All of one length, as CTranslate2 reads what is longer than the rest slowly."""
    tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
    taken: list[str] = []
    for word in " ".join(sentences(1000)).split():
        taken.append(word)
        prompt = form.format(" ".join(taken))
        if (length := len(tokenizer.encode(prompt))) >= PROMPT_TOKENS:
            taken = []
        if length == PROMPT_TOKENS:
            yield prompt


def measure(
    engines: dict[str, Engine], source: Iterator[str], callers: int, rounds: int
) -> dict[str, list[Round]]:
    """The engines take turns, on new prompts in each round. The first only warms up."""
    found: dict[str, list[Round]] = {name: [] for name in engines}
    for turn in range(rounds + 1):
        prompts = list(itertools.islice(source, callers))
        for name in sorted(engines, reverse=turn % 2):
            found[name].append(engines[name](prompts))
            assert found[name][-1].tokens == TOKENS * callers, name
        # The peer's tokenizer leaves a space before punctuation, where T5's has none.
        texts = {"".join("".join(each[-1].texts).split()) for each in found.values()}
        assert len(texts) == 1, texts
    return {name: each[1:] for name, each in found.items()}


def report(title: str, found: dict[str, list[Round]]) -> dict[str, float]:
    """Prints a row, and returns each provider's ratio to the peer."""
    cells, ratios = [], {}
    for name, rounds in found.items():
        cell = f"{statistics.median(each.rate for each in rounds):.0f}"
        if name != PEER and PEER in found:
            pairs = zip(rounds, found[PEER], strict=True)
            ratios[name] = statistics.median(a.rate / b.rate for a, b in pairs)
            cell += f" ({ratios[name]:.2f}x)"
        first = statistics.median(s for r in rounds for s in r.first_token_seconds)
        cells.append(f"{cell}, {first * 1000:.0f} ms")
    print(f"| {title} | {' | '.join([*cells, '-'][:3])} |", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with Optimum")
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    tools, missed = options.environment.absolute() / "bin", []
    print("Tokens a second, and the time to the first token\n")
    print(f"| | Ours on OpenVINO | Ours on the CPU provider | {PEER} |")
    print("|---|--:|--:|--:|")
    for name, (source, form, floors) in MODELS.items():
        if not re.search(options.only, name):
            continue
        export = exports.export(options.environment, source, exports.FOLDER / name)
        prompts = make_prompts(export, form)
        with contextlib.ExitStack() as stack:
            engines = stack.enter_context(start_ours(export))
            if (tools / "ct2-transformers-converter").exists():
                engines[PEER] = stack.enter_context(start_peer(tools, source, export))
            for callers, floor, of_faster in zip(
                CALLERS, floors, FLOORS_ON_THE_FASTER, strict=True
            ):
                title = f"{Path(source).name}, {callers} caller{'s' * (callers > 1)}"
                found = measure(engines, prompts, callers, options.rounds)
                ratios = report(title, found)
                if ratios and ratios["OpenVINO"] < floor:
                    missed.append(f"{title} under {floor}x on OpenVINO")
                if ratios and max(ratios.values()) < of_faster:
                    missed.append(f"{title} under {of_faster}x on either provider")
    print(f"\nFloors missed: {', '.join(missed) or 'none of those measured'}")


if __name__ == "__main__":
    main()
