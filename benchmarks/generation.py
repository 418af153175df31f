"""Language models through our server, beside llama.cpp's server and OpenVINO GenAI."""

import argparse
import contextlib
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support import exports

from . import generators
from .generators import Engine, Work, make_prompts, median_ratio, take_turns
from .language_models import GENAI, Files

MODELS = {"smollm2": exports.SMOL, "smollm2-360m": exports.SMOL.replace("135", "360")}
SHORT = 48
LONG = 512
TOKENS = 64
TURNS = 10
USER = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
COLUMNS = ["1 caller", "8 callers", "First token", "Again"]
# Ours, a peer, and the least that we accept in each column as a multiple of its speed.
FLOORS = [
    ("Ours", "llama.cpp F32", (1.3, 1.9, 1.5, 0.5)),
    ("Ours int8", "llama.cpp Q8_0", (1.15, 1.4, 1.7, 0.5)),
    ("Ours int8", "GenAI int8", (1.1, 0.9, 0.75, 0.5)),
    ("Ours int4", "llama.cpp Q4_0", (0, 0, 0, 0)),
]
MOST_DIVERGENCE = 0.006
MOST_SHARE_OF_FIRST_TURN = 0.25
LEAST_WITH_SCHEMA = 0.9
_FIELDS = {"name": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}}
_RECORD = {"properties": _FIELDS, "required": list(_FIELDS), "type": "object"}
# No answer ends within the tokens that are timed.
SCHEMA = {"type": "array", "items": _RECORD, "minItems": 20}


def starts(files: Files) -> dict[str, contextlib.AbstractContextManager[Engine]]:
    return {
        "Ours": generators.ours(files.export),
        "Ours on OpenVINO": generators.ours(files.export, providers=[OPENVINO]),
        "llama.cpp F32": generators.llama_cpp(files.gguf("F32")),
        "Ours int8": generators.ours(files.optimized("int8")),
        "llama.cpp Q8_0": generators.llama_cpp(files.gguf("Q8_0")),
        "GenAI int8": generators.library(GENAI, "genai_worker.py", files.genai()),
        "Ours int4": generators.ours(files.optimized("int4")),
        "llama.cpp Q4_0": generators.llama_cpp(files.gguf("Q4_0")),
    }


def measure(
    files: Files, engines: dict[str, Engine], rounds: int
) -> dict[str, list[tuple[float, ...]]]:
    """For each engine and column, the speed in each round."""
    short, long = (make_prompts(files.export, USER, size) for size in (SHORT, LONG))

    def make() -> Work:
        one, *eight = itertools.islice(short, 9)
        document = next(long)

        def work(engine: Engine) -> tuple[float, ...]:
            rates = [engine.generate(each, TOKENS).rate for each in ([one], eight)]
            firsts = [engine.generate([document], 1).first for _ in range(4)]
            return *rates, 1 / firsts[0], 1 / statistics.median(firsts[1:])

        return work

    found = take_turns(engines, rounds, make)
    return {name: list(zip(*each, strict=True)) for name, each in found.items()}


def chat(files: Files, engine: Engine) -> Iterator[float]:
    """The time to the first token of each turn, after a long system prompt."""
    system = "<|im_start|>system\nAnswer from this: {}<|im_end|>\n"
    text = next(make_prompts(files.export, system, 2 * LONG))
    for question in itertools.islice(make_prompts(files.export, USER, 24), TURNS):
        turn = engine.generate([text := text + question], 24)
        text += f"{turn.texts[0]}<|im_end|>\n"
        yield turn.first


def schema_speeds(files: Files, engine: Engine, rounds: int) -> Iterator[float]:
    """For 1 and for 8 callers, tokens a second with a schema over those without."""
    prompts = make_prompts(files.export, USER, SHORT)
    wanted = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    for callers in (1, 8):
        rates: dict[bool, list[float]] = {True: [], False: []}
        for turn, has_schema in itertools.product(range(rounds), rates):
            has_schema ^= turn % 2 == 1
            own = list(itertools.islice(prompts, callers))
            found = engine.generate(
                own,
                TOKENS,
                response_format=wanted if has_schema else None,
                cache_salt="s",
            )
            rates[has_schema].append(found.rate)
        yield median_ratio(rates[True], rates[False])


def run(files: Files, options: argparse.Namespace) -> Iterator[str]:
    """Prints the tables, and yields the floors that were missed."""
    divergences = {}
    if not options.no_kl:
        names = ["Ours int8", "Ours int4", "llama.cpp Q8_0", "llama.cpp Q4_0"]
        found = files.our_divergences("int8", "int4")
        found += files.their_divergences("Q8_0", "Q4_0")
        divergences = dict(zip(names, found, strict=True))
    with contextlib.ExitStack() as stack:
        chosen = {
            n: s for n, s in starts(files).items() if re.search(options.engines, n)
        }
        engines = {name: stack.enter_context(start) for name, start in chosen.items()}
        for engine in engines.values():
            engine.generate(["Hello"], 2)
        memory = {name: engine.megabytes() for name, engine in engines.items()}
        speeds = measure(files, engines, options.rounds)
        turns = list(chat(files, engines["Ours"])) if "Ours" in engines else []
        with_schema = {
            name: list(schema_speeds(files, engines[name], 2 * options.rounds))
            for name in ("Ours", "Ours int8")
            if name in engines and files.export.name == "smollm2"
        }
    print(
        "| | 1 caller, tokens/s | 8 callers | First token, ms | Again, ms | KL | MB |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, columns in speeds.items():
        one, eight, first, again = map(statistics.median, columns)
        kl = f"{divergences[name]:.4f}" if name in divergences else ""
        cells = f"{one:.0f} | {eight:.0f} | {1e3 / first:.0f} | {1e3 / again:.0f}"
        print(f"| {name} | {cells} | {kl} | {memory[name]:.0f} |")
    print(f"\n| Ours | Peer | {' | '.join(COLUMNS)} |\n|---|---|--:|--:|--:|--:|")
    for own, peer, floors in FLOORS:
        if {own, peer} <= speeds.keys():
            ratios = list(map(median_ratio, speeds[own], speeds[peer]))
            print(f"| {own} | {peer} | {' | '.join(f'{r:.2f}x' for r in ratios)} |")
            for column, ratio, floor in zip(COLUMNS, ratios, floors, strict=True):
                if ratio < floor:
                    yield f"{column} under {floor}x {peer}"
    if divergences.get("Ours int8", 0) > MOST_DIVERGENCE:
        yield f"int8's KL over {MOST_DIVERGENCE}"
    for name, (one, eight) in with_schema.items():
        print(f"\n{name} with a schema: {one:.2f}x for 1 caller, {eight:.2f}x for 8")
        if min(one, eight) < LEAST_WITH_SCHEMA:
            yield f"{name} with a schema under {LEAST_WITH_SCHEMA}x"
    if turns:
        print(f"\nA chat's first turn starts in {turns[0] * 1e3:.0f} ms,", end=" ")
        print(f"and turn {TURNS} in {turns[-1] * 1e3:.0f} ms")
        if turns[-1] > turns[0] * MOST_SHARE_OF_FIRST_TURN:
            yield "the last turn of a chat"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with Optimum")
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    parser.add_argument(
        "--engines", default="", help="a pattern for the engines' names"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-kl", action="store_true", help="measure only speed")
    options = parser.parse_args()
    for name, source in MODELS.items():
        if re.search(options.only, name):
            print(f"\n## {source}\n", flush=True)
            missed = list(
                run(Files(options.environment.absolute(), name, source), options)
            )
            print(f"\nFloors missed: {', '.join(missed) or 'none of those measured'}")


if __name__ == "__main__":
    main()
