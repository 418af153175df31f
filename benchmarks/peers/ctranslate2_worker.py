"""CTranslate2 as a library, without a server. It answers each line of JSON with one.

Its arguments are the converted model's folder, the tokenizer.json and the threads. The
prompts of a line make one batch, which is the best case for it.
"""

import json
import sys
import time
from pathlib import Path

import ctranslate2
from tokenizers import Tokenizer

folder = sys.argv[1]
tokenizer = Tokenizer.from_file(sys.argv[2])
has_encoder = not Path(folder, "vocabulary.json").exists()
model = (ctranslate2.Translator if has_encoder else ctranslate2.Generator)(
    folder, compute_type="float32", inter_threads=1, intra_threads=int(sys.argv[3])
)


def generate(prompts: list[str], count: int) -> dict[str, object]:
    started = time.monotonic()
    firsts = {}

    def note(step: ctranslate2.GenerationStepResult) -> None:
        firsts.setdefault(step.batch_id, time.monotonic() - started)

    tokens = [encoding.tokens for encoding in tokenizer.encode_batch(prompts)]
    if has_encoder:
        results = model.translate_batch(
            tokens,
            beam_size=1,
            min_decoding_length=count,
            max_decoding_length=count,
            callback=note,
        )
        made = [result.hypotheses[0] for result in results]
    else:
        results = model.generate_batch(
            tokens,
            min_length=count,
            max_length=count,
            include_prompt_in_result=False,
            callback=note,
        )
        made = [result.sequences[0] for result in results]
    ids = [list(map(tokenizer.token_to_id, row)) for row in made]
    return {
        "texts": tokenizer.decode_batch(ids),
        "tokens": sum(map(len, made)),
        "seconds": time.monotonic() - started,
        "first_token_seconds": list(firsts.values()),
    }


for line in sys.stdin:
    print(json.dumps(generate(*json.loads(line))), flush=True)
