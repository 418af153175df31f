"""OpenVINO GenAI as a library, without a server. It answers each line of JSON with one.

Its arguments are the exported model's folder and the threads.
"""

import json
import sys
import time

import openvino_genai as genai

scheduling = genai.SchedulerConfig()
scheduling.enable_prefix_caching = True
pipeline = genai.ContinuousBatchingPipeline(
    sys.argv[1], scheduling, "CPU", {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
)


def generate(prompts: list[str], count: int) -> dict[str, object]:
    started = time.monotonic()
    firsts = {}
    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    config.apply_chat_template = False
    handles = [pipeline.add_request(*pair, config) for pair in enumerate(prompts)]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for index, handle in enumerate(handles):
            if index not in firsts and handle.can_read():
                firsts[index] = time.monotonic() - started
    made = [handle.read_all()[0].generated_ids for handle in handles]
    return {
        "texts": pipeline.get_tokenizer().decode(made),
        "tokens": sum(map(len, made)),
        "seconds": time.monotonic() - started,
        "first_token_seconds": list(firsts.values()),
    }


for line in sys.stdin:
    print(json.dumps(generate(*json.loads(line))), flush=True)
