"""What speculative decoding gains, in our server and in llama.cpp's."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from . import generators
from .chats import MORE_FREE_QUESTIONS, QUESTIONS
from .generation import USER
from .generators import Engine, median_ratio, take_turns
from .language_models import LARGE, SMALL, Files

TOKENS = 96
PLAIN = "Ours"
# The least speed for each kind of question, as a multiple of our plain speed.
FLOORS = {"Ours, look-up": (1.7, 1.7, 0.97), "Ours, draft model": (1.8, 1.8, 1.8)}
LEAST_IN_A_BATCH = 0.97
# llama.cpp's look-up waits for 12 equal tokens by default, and gains less then.
THEIR_LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"


def starts(
    large: Files, small: Files
) -> dict[str, contextlib.AbstractContextManager[Engine]]:
    ours = large.ours("int8")
    theirs = large.gguf("Q8_0")
    our_draft = {"draft_model": str(small.ours("int8"))}
    their_draft = f"--spec-draft-model {small.gguf('Q8_0')}"
    return {
        PLAIN: generators.ours(ours, pipeline={"speculation": False}),
        "Ours, look-up": generators.ours(ours),
        "Ours, draft model": generators.ours(ours, pipeline=our_draft),
        "llama.cpp": generators.llama_cpp(theirs, 1),
        "llama.cpp, look-up": generators.llama_cpp(
            theirs, 1, f"--spec-type ngram-simple {THEIR_LOOKUP}"
        ),
        "llama.cpp, draft model": generators.llama_cpp(
            theirs, 1, f"--spec-type draft-simple {their_draft}"
        ),
    }


def rates_for(engines: dict[str, Engine], questions: list[str]) -> dict[str, float]:
    """Returns each engine's tokens a second, after the first token of each answer."""
    tokens = dict.fromkeys(engines, 0)
    seconds = dict.fromkeys(engines, 0.0)
    for turn, question in enumerate(questions):
        our_texts = set()
        for name in sorted(engines, reverse=turn % 2):
            engines[name].generate(["Hello"], 2)
            answer = engines[name].generate(
                [USER.format(question)], TOKENS, may_end=True
            )
            tokens[name] += answer.tokens - 1
            seconds[name] += answer.decoding_seconds
            if name.startswith(PLAIN):
                our_texts.update(answer.texts)
        assert len(our_texts) == 1, f"speculation has changed an answer: {our_texts}"
    return {name: tokens[name] / seconds[name] for name in engines}


def run(engines: dict[str, Engine], rounds: int, repeats: int) -> Iterator[str]:
    """Prints the table, and yields the floors that were missed."""
    columns = [
        rates_for(engines, questions * repeats) for questions in QUESTIONS.values()
    ]
    free = [*QUESTIONS["A free question"], *MORE_FREE_QUESTIONS]
    prompts = [USER.format(question) for question in free]
    ours = {name: each for name, each in engines.items() if name.startswith(PLAIN)}
    batches = take_turns(
        ours, rounds, lambda: lambda engine: engine.generate(prompts, 64).rate
    )
    print(f"| Tokens/s | {' | '.join(QUESTIONS)} | 8 callers |\n|---|--:|--:|--:|--:|")
    for name in engines:
        plain = name.partition(",")[0]
        gains = [rates[name] / rates[plain] for rates in columns]
        cells = [
            f"{r[name]:.1f} ({gain:.2f}x)"
            for r, gain in zip(columns, gains, strict=True)
        ]
        in_batch = median_ratio(batches[name], batches[PLAIN]) if name in ours else None
        cells.append(f"{in_batch:.2f}x" if in_batch else "")
        print(f"| {name} | {' | '.join(cells)} |")
        for kind, gain, floor in zip(
            QUESTIONS, gains, FLOORS.get(name, ()), strict=False
        ):
            if gain < floor:
                yield f"{name}: {kind.lower()} under {floor}x"
        if in_batch and in_batch < LEAST_IN_A_BATCH:
            yield f"{name}: 8 callers under {LEAST_IN_A_BATCH}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with transformers")
    parser.add_argument(
        "--engines", default="", help="a pattern for the engines' names"
    )
    parser.add_argument("--rounds", type=int, default=10, help="of the 8 callers")
    parser.add_argument("--repeats", type=int, default=3, help="of each lone question")
    options = parser.parse_args()
    tools = options.environment.absolute()
    available = starts(Files(tools, "1.7b", LARGE), Files(tools, "135m", SMALL))
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(start)
            for name, start in available.items()
            if re.search(options.engines, name)
        }
        missed = list(run(engines, options.rounds, options.repeats))
    print(f"\nFloors missed: {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
