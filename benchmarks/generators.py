"""Starts the engines that generate text, each behind one interface."""

import contextlib
import functools
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tokenizers import Tokenizer

from mlserver_onnx_openvino.core.resources import available_cpus
from tests.support import graphs
from tests.support.server import PROJECT, Server, free_ports

from .bulk_text import sentences
from .servers import PEERS

LLAMA = PROJECT / ".cache/llama.cpp"


class Round(NamedTuple):
    texts: list[str]
    tokens: int
    seconds: float
    first_token_seconds: list[float]

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    @property
    def first(self) -> float:
        return statistics.median(self.first_token_seconds)

    @property
    def decoding_seconds(self) -> float:
        return self.seconds - self.first


class Engine(NamedTuple):
    # It makes exactly that many greedy tokens for each prompt, all at once.
    # A server takes further parameters too. With `may_end`, a text may be shorter.
    generate: Callable[..., Round]
    pid: int

    def megabytes(self) -> float:
        process = psutil.Process(self.pid)
        family = [process, *process.children(recursive=True)]
        return sum(each.memory_full_info().pss for each in family) / 1e6


Work = Callable[[Engine], Any]


@contextlib.contextmanager
def ours(folder: Path, **extra: Any) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as root:
        graphs.save_settings(Path(root, "m"), extra, {"uri": str(folder)})
        with Server(root, openvino_poll_seconds=None) as server:
            server.wait(seconds=600)
            yield _through(server, lambda count: {"min_tokens": count})
            assert not server.metric("openvino_fallbacks_total"), server.log


@contextlib.contextmanager
def llama_cpp(file: Path, slots: int = 8, more: str = "") -> Iterator[Engine]:
    """The slots share 8,192 tokens equally. `more` has further options."""
    ports = free_ports(3)
    options = f"--threads {available_cpus()} --parallel {slots} --ctx-size 8192"
    options += f" --cache-ram 0 --offline {more}"
    command = [LLAMA / "build/bin/llama-server", "--model", file, *options.split()]
    command += ["--host", "127.0.0.1", "--port", str(ports[0])]
    with Server(None, command=command, ports=ports) as server:
        server.wait("/health", seconds=120)
        yield _through(server, lambda _: {"ignore_eos": True})


@contextlib.contextmanager
def library(environment: Path, worker: str, *arguments: Any) -> Iterator[Engine]:
    """A peer without a server. `worker` answers each line of JSON with one."""
    command = [environment / "bin/python", PEERS / worker, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, str(available_cpus())], **pipes) as process:

        def generate(prompts: list[str], count: int) -> Round:
            print(json.dumps([prompts, count]), file=process.stdin, flush=True)
            return Round(**json.loads(process.stdout.readline()))

        yield Engine(generate, process.pid)


def make_prompts(export: Path, form: str, length: int) -> Iterator[str]:
    """All of one length, and each of other sentences than those before."""
    tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
    taken: list[str] = []
    for word in " ".join(sentences(2000)).split():
        taken.append(word)
        prompt = form.format(" ".join(taken))
        if (count := len(tokenizer.encode(prompt))) > length:
            taken.pop()
        elif count == length:
            taken = []
            yield prompt


def take_turns(
    engines: dict[str, Engine],
    rounds: int,
    make: Callable[[], Work],
    wakes: bool = True,
) -> dict[str, list[Any]]:
    """`make` gives each round's work. A first round only warms up.

    With `wakes`, a short request comes before each turn, as the system may have paged
    out an engine's weights while it waited.
    """
    found: dict[str, list[Any]] = {name: [] for name in engines}
    for turn in range(rounds + 1):
        work = make()
        # In a fixed order, an engine's place would bias its speed by several percent.
        for name in random.Random(turn).sample(list(engines), len(engines)):
            if wakes:
                engines[name].generate(["Hello"], 2)
            found[name].append(work(engines[name]))
    return {name: each[1:] for name, each in found.items()}


def median_ratio(first: list[float], second: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def _through(server: Server, exactly: Callable[[int], dict[str, Any]]) -> Engine:
    def generate(
        prompts: list[str], count: int, may_end: bool = False, **parameters: Any
    ) -> Round:
        body = {"max_tokens": count, **parameters}
        if not may_end:
            body |= exactly(count)
        started = time.monotonic()
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(functools.partial(_stream, server, body), prompts))
        texts, tokens, firsts = map(list, zip(*replies, strict=True))
        assert may_end or sum(tokens) == count * len(prompts)
        return Round(texts, sum(tokens), time.monotonic() - started, firsts)

    return Engine(generate, server.process.pid)


def _stream(
    server: Server, body: dict[str, Any], prompt: str
) -> tuple[str, int, float]:
    """The text, its tokens, and the time to the first of them."""
    body = body | {"model": "m", "prompt": prompt, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    started = time.monotonic()
    first = None
    events = []
    with server.post("/v1/completions", json=body, stream=True) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines(None):
            # During a long prefill, llama.cpp sends comments.
            if line.startswith(b"data: "):
                first = first or time.monotonic() - started
                events.append(line.removeprefix(b"data: "))
    chunks = [json.loads(event) for event in events if event != b"[DONE]"]
    text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    return text, chunks[-1]["usage"]["completion_tokens"], first
