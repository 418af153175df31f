"""Language models through our server, beside llama.cpp's server and OpenVINO GenAI."""

import argparse
import contextlib
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from . import generators
from .generators import Engine, Work, make_prompts, median_ratio, take_turns
from .language_models import GENAI, LARGE, LONG_CONTEXT, SMALL, Files

MODELS = {"135m": SMALL, "1.7b": LARGE}
SHORT = 48
LONG = 512
TOKENS = 64
TURNS = 10
USER = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
COLUMNS = ["1 caller", "8 callers", "First token", "Again", "A step at 4,000"]
# Ours, a peer, and the least that we accept in each column as a multiple of its speed.
FLOORS = {
    "135m": [
        ("Ours", "llama.cpp F32", (1.3, 1.9, 1.5, 0.5, 0)),
        ("Ours int8", "llama.cpp Q8_0", (1.15, 1.4, 1.7, 0.5, 0)),
        ("Ours int8", "GenAI int8", (1.2, 0.9, 1.0, 0.5, 0)),
        ("Ours int4", "llama.cpp Q4_0", (0, 0, 0, 0, 0)),
    ],
    "1.7b": [
        ("Ours int8", "GenAI int8", (1.0, 1.15, 1.2, 0, 1.2)),
        ("Ours int8", "llama.cpp Q8_0", (1.0, 2.5, 3, 0, 1.2)),
        ("Ours int4", "llama.cpp Q4_0", (1.1, 1.8, 2, 0, 1.2)),
    ],
}
MOST_DIVERGENCE = 0.006
MOST_SHARE_OF_FIRST_TURN = 0.25
LEAST_WITH_SCHEMA = 0.9
_FIELDS = {"name": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}}
_RECORD = {"properties": _FIELDS, "required": list(_FIELDS), "type": "object"}
# No answer ends within the tokens that are timed.
SCHEMA = {"type": "array", "items": _RECORD, "minItems": 20}


@contextlib.contextmanager
def started(
    files: Files, options: argparse.Namespace, slots: int
) -> Iterator[dict[str, Engine]]:
    """Starts the engines that the model's floors name. None of them speculates."""

    def ours(weights: str) -> contextlib.AbstractContextManager[Engine]:
        native = "avx2" if options.avx2 else True
        plain = {"speculation": False}
        return generators.ours(
            files.ours(weights), pipeline=plain, native_operators=native
        )

    starts = {
        "Ours": lambda: ours("f32"),
        "llama.cpp F32": lambda: generators.llama_cpp(files.gguf("F32"), slots),
        "Ours int8": lambda: ours("int8"),
        "llama.cpp Q8_0": lambda: generators.llama_cpp(files.gguf("Q8_0"), slots),
        "GenAI int8": lambda: generators.library(
            GENAI, "genai_worker.py", files.genai()
        ),
        "Ours int4": lambda: ours("int4"),
        "llama.cpp Q4_0": lambda: generators.llama_cpp(files.gguf("Q4_0"), slots),
    }
    named = {name for *pair, _ in FLOORS[files.name] for name in pair}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(start())
            for name, start in starts.items()
            if name in named and re.search(options.engines, name)
        }


def measure(
    files: Files, engines: dict[str, Engine], rounds: int
) -> dict[str, list[tuple[float, ...]]]:
    """For each engine and column, the speed in each round."""
    short, long = (
        make_prompts(files.ours("int8"), USER, size) for size in (SHORT, LONG)
    )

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


def long_steps(
    files: Files, engines: dict[str, Engine], rounds: int
) -> dict[str, list[float]]:
    """For each engine and round, the steps a second after one long prompt."""
    prompt = next(make_prompts(files.ours("int8"), USER, LONG_CONTEXT))
    count = TOKENS // 2

    def work(engine: Engine) -> float:
        return (count - 1) / engine.generate([prompt], count).decoding_seconds

    # Another request in between would take the prompt out of llama.cpp's only slot.
    return take_turns(engines, rounds, lambda: work, wakes=False)


def chat(files: Files, engine: Engine) -> Iterator[float]:
    """The time to the first token of each turn, after a long system prompt."""
    system = "<|im_start|>system\nAnswer from this: {}<|im_end|>\n"
    text = next(make_prompts(files.ours("int8"), system, 2 * LONG))
    for question in itertools.islice(make_prompts(files.ours("int8"), USER, 24), TURNS):
        turn = engine.generate([text := text + question], 24)
        text += f"{turn.texts[0]}<|im_end|>\n"
        yield turn.first


def schema_speeds(files: Files, engine: Engine, rounds: int) -> Iterator[float]:
    """For 1 and for 8 callers, tokens a second with a schema over those without."""
    prompts = make_prompts(files.ours("int8"), USER, SHORT)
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


def divergences_of(files: Files) -> Iterator[str]:
    """Prints the KL divergences, and yields the ceilings that were missed."""
    int8, int4 = files.our_divergences("int8", "int4")
    q8, q4 = files.their_divergences("Q8_0", "Q4_0")
    print("| KL divergence | Ours | Ours at 4,000 | llama.cpp |\n|---|--:|--:|--:|")
    for name, (short, long), theirs in (("8 bits", int8, q8), ("4 bits", int4, q4)):
        print(f"| {name} | {short:.4f} | {long:.4f} | {theirs:.4f} |", flush=True)
    if max(int8) > MOST_DIVERGENCE:
        yield f"int8's KL over {MOST_DIVERGENCE}"
    if int4[0] > q4:
        yield "int4's KL over Q4_0's"


def speeds_of(files: Files, options: argparse.Namespace) -> Iterator[str]:
    """Prints the tables, and yields the floors that were missed."""
    with started(files, options, slots=8) as engines:
        for engine in engines.values():
            engine.generate(["Hello"], 2)
        memory = {name: engine.megabytes() for name, engine in engines.items()}
        speeds = measure(files, engines, options.rounds)
        turns = list(chat(files, engines["Ours"])) if "Ours" in engines else []
        with_schema = {
            name: list(schema_speeds(files, engines[name], 2 * options.rounds))
            for name in ("Ours", "Ours int8")
            if name in engines and files.name == "135m"
        }
    with started(files, options, slots=1) as engines:
        for name, rates in long_steps(files, engines, options.rounds).items():
            speeds[name].append(tuple(rates))
    titles = "1 caller, tokens/s | 8 callers | First token, ms | Again, ms"
    print(f"\n| | {titles} | A step at 4,000, ms | MB |\n|---{'|--:' * 6}|")
    for name, columns in speeds.items():
        one, eight, *others = map(statistics.median, columns)
        times = " | ".join(f"{1e3 / rate:.0f}" for rate in others)
        print(f"| {name} | {one:.1f} | {eight:.1f} | {times} | {memory[name]:.0f} |")
    print(f"\n| Ours | Peer | {' | '.join(COLUMNS)} |\n|---|---{'|--:' * 5}|")
    for own, peer, floors in FLOORS[files.name]:
        if {own, peer} <= speeds.keys():
            ratios = list(map(median_ratio, speeds[own], speeds[peer]))
            print(f"| {own} | {peer} | {' | '.join(f'{r:.2f}x' for r in ratios)} |")
            for column, ratio, floor in zip(COLUMNS, ratios, floors, strict=True):
                if ratio < floor:
                    yield f"{column} under {floor}x {peer}"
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
    parser.add_argument("environment", type=Path, help="a venv with transformers")
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    parser.add_argument(
        "--engines", default="", help="a pattern for the engines' names"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--part", choices=["kl", "speed"], help="measure only this")
    parser.add_argument("--avx2", action="store_true", help="hold ours to AVX2")
    options = parser.parse_args()
    for name, source in MODELS.items():
        if re.search(options.only, name):
            print(f"\n## {source}\n", flush=True)
            files = Files(options.environment.absolute(), name, source)
            missed = []
            if options.part != "speed":
                missed += divergences_of(files)
            if options.part != "kl":
                missed += speeds_of(files, options)
            print(f"\nFloors missed: {', '.join(missed) or 'none of those measured'}")


if __name__ == "__main__":
    main()
