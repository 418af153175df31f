"""T5's tokens a second and time to first token, beside CTranslate2."""

import argparse
import contextlib
import itertools
import statistics
from pathlib import Path

from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support import exports

from . import generators
from .generators import make_prompts, median_ratio, take_turns

PROMPT_TOKENS = 48
TOKENS = 64
PEER = "CTranslate2"
# By the number of callers.
FLOORS = {1: 0.9, 8: 1.2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="with Optimum and CTranslate2")
    parser.add_argument("--rounds", type=int, default=5)
    options, _ = parser.parse_known_args()
    tools = options.environment.absolute()
    missed = []
    export = exports.export(tools, exports.T5, exports.FOLDER / "t5")
    converter = [tools / "bin/ct2-transformers-converter", "--quantization", "float32"]
    converted = exports.make_once(
        exports.FOLDER.with_name("ctranslate2") / "t5",
        [*converter, "--model", exports.T5, "--force", "--output_dir"],
    )
    worker = "ctranslate2_worker.py", converted, export / "tokenizer.json"
    starts = {
        "Ours": generators.ours(export),
        "Ours on OpenVINO": generators.ours(export, providers=[OPENVINO]),
        PEER: generators.library(tools, *worker),
    }
    source = make_prompts(export, "summarize: {}", PROMPT_TOKENS)
    print(f"| t5-small | {' | '.join(starts)} |\n|---|--:|--:|--:|")
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(each) for name, each in starts.items()}
        for callers, floor in FLOORS.items():

            def make(callers: int = callers) -> generators.Work:
                prompts = list(itertools.islice(source, callers))
                return lambda engine: engine.generate(prompts, TOKENS)

            found = take_turns(engines, options.rounds, make)
            for same in zip(*found.values(), strict=True):
                # Unlike T5's tokenizer, the peer leaves a space before punctuation.
                assert len({"".join("".join(one.texts).split()) for one in same}) == 1
            rates = {name: [one.rate for one in each] for name, each in found.items()}
            cells = (
                f"{statistics.median(own):.0f} "
                f"({median_ratio(own, rates[PEER]):.2f}x), "
                f"{statistics.median(one.first for one in found[name]) * 1000:.0f} ms"
                for name, own in rates.items()
            )
            print(f"| {callers} caller{'s' * (callers > 1)} | {' | '.join(cells)} |")
            if median_ratio(rates["Ours"], rates[PEER]) < floor:
                missed.append(f"{callers} caller(s) under {floor}x")
    print(f"\nFloors missed: {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
