"""Large requests and small ones to the same models. Neither kind may fail."""

import base64
import io
import random
import time

from PIL import Image

from mlserver_onnx_openvino.conversion.weights import quantise_weights
from tests.heavy.soak.saboteurs import Actor
from tests.support import generators, graphs, llamas
from tests.support.graphs import chain, node

PROMPTS, TOKENS = ("a", "hello", "the quick brown fox"), 400
COLOURS = ("red", "lime", "blue")


def add_shared_models(root):
    generators.save_decoder_only(root / "writer")
    # Both have our operators. The second gives the texts that the first must match.
    pipelines = {"guesser": {"draft_model": "."}, "plain": {"speculation": False}}
    for name, pipeline in pipelines.items():
        llamas.save(root / name, quantise_weights(llamas.decoder(), 8))
        graphs.save_settings(root / name, {"pipeline": pipeline})
    mean = [node("GlobalAveragePool", "x", "mean"), node("Flatten", "mean", "y")]
    graphs.save(root / "colours", chain(mean, ["n", 3, 224, 224]))
    (root / "colours/labels.txt").write_text("\n".join(COLOURS))
    # A request that had to wait for the whole of a large one would time out.
    pipeline = {"type": "image_classification", "top_k": 1}
    graphs.save_settings(root / "colours", {"pipeline": pipeline, "timeout": 3})
    graphs.save_settings(root / "writer", {"timeout": 3})


def picture(colour):
    Image.new("RGB", (400, 300), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


class Crowd(Actor):
    KINDS = ("many_prompts", "one_prompt", "many_pictures", "one_picture", "guesses")

    def __init__(self, server, seed):
        self.server, self.random = server, random.Random(seed)
        self.texts = {prompt: generators.expected(prompt, TOKENS) for prompt in PROMPTS}
        self.files = {colour: picture(colour) for colour in COLOURS}

    def many_prompts(self):
        return self.write(64, TOKENS)

    def one_prompt(self):
        return self.write(1, 2)

    def guesses(self):
        prompts = self.random.choices(PROMPTS, k=self.random.choice([1, 1, 3, 40]))
        body = {"text_input": prompts, "max_tokens": TOKENS}
        if self.random.random() < 0.5:
            body |= {"temperature": 0.5, "seed": self.random.randrange(1000)}
        facts = self.server.get("/v2/models/guesser").json()["parameters"]
        assert facts["native_operators"], facts
        found = self.ask("guesser", "text_output", **body)
        is_right = found == self.ask("plain", "text_output", **body)
        return "right, with speculation" if is_right else "wrong"

    def many_pictures(self):
        return self.look(256)

    def one_picture(self):
        return self.look(1)

    def write(self, count, tokens):
        prompts = self.random.choices(PROMPTS, k=count)
        found = self.ask("writer", "text_output", text_input=prompts, max_tokens=tokens)
        is_right = found == [self.texts[prompt][:tokens] for prompt in prompts]
        return f"right, with {count} prompt(s)" if is_right else "wrong"

    def look(self, count):
        colours = self.random.choices(COLOURS, k=count)
        found = self.ask("colours", "label", image=[self.files[c] for c in colours])
        return f"right, with {count} picture(s)" if found == colours else "wrong"

    def ask(self, model, output, **body):
        time.sleep(self.random.uniform(0, 0.5))
        reply = self.generate(model, timeout=300, **body)
        assert reply.ok, reply.text
        return reply.json()[output]
