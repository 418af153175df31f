"""Judges a generator by its next-token distributions on given text.

Whole greedy texts are no use for this: one near tie changes all that follows.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.errors import LoadError, RequestError
from ...core.tensors import Array
from ...generation.decoder import Decoder, Prompt
from ...generation.model_runner import ModelRunner
from ...generation.sampler import log_softmax
from ...tasks.base import Task
from ..measure.samples import SampleRequest, as_request
from ..measure.serving import Verified
from .agreement import Agreement

# The original's distributions are held in memory, at 4 bytes for each possible token.
_MAX_POSITIONS = 768
PROMPT_TOKENS = 128
_ANSWER_TOKENS = 16
# These texts are judged if the user gives no samples.
_TEXTS = (
    "The harbour froze in the second week of January, which nobody alive could "
    "remember. Children walked out to the nearest buoy, and the ferryman, having "
    "nothing to do, repainted every bench on the quay. When the thaw came, it took "
    "two boats with it, and the council argued until June about who should pay.",
    "Question: Why does bread go stale faster in a refrigerator?\nAnswer: Staling is "
    "mostly not a loss of water. The starch that was swollen by baking slowly forms "
    "crystals again, and it does so fastest just above freezing. Warming a slice melts "
    "some of those crystals, which is why toast seems fresh.",
    "def merge(left, right):\n    result = []\n    while left and right:\n"
    "        side = left if left[0] <= right[0] else right\n"
    "        result.append(side.pop(0))\n    return result + left + right\n\n"
    "# Both lists must be sorted. The time grows with the sum of their lengths.",
    "Revenue rose by 7% to 412 million euros in the third quarter, while margins "
    "narrowed, as freight cost more than a year earlier. The board kept its forecast, "
    "but warned that orders from two large customers might slip into next spring.",
    "Hello! I ordered a blue kettle on 3 March, and the parcel that came today holds a "
    "toaster. Could you send the right item, and tell me how to return this one? I am "
    "at home on Thursday afternoon. Merci beaucoup, et bonne journée.",
    "A train leaves at 9:40 and covers 210 km at an average of 84 km an hour. To find "
    "when it arrives, divide the distance by the speed, which gives 2.5 hours. Adding "
    "that to the time of departure, we see that it reaches the station at 12:10.",
)


def built_in_samples() -> list[SampleRequest]:
    return [
        SampleRequest({"text_input": np.array([t.encode()], object)}) for t in _TEXTS
    ]


class NextTokenJudge:
    """Compares a variant with the original, on prompts and the original's answers."""

    def __init__(
        self, task: Task, original: Decoder, samples: Sequence[SampleRequest]
    ) -> None:
        self._texts: list[tuple[Prompt, list[int]]] = []
        self._expected: list[Array] = []
        # This says why each sample that was left out is refused.
        self.refused: list[str] = []
        for sample in samples:
            request = as_request(sample)
            try:
                parameters = task.parameters_of(request)
                spec = next(iter(task.preprocess(request, parameters)))
            except RequestError as error:
                self.refused.append(f"{sample.origin}: {error}")
                continue
            source = spec.prompt.encoder_inputs
            tokens = spec.prompt.tokens
            prompt = Prompt(source, tokens[:PROMPT_TOKENS])
            answer = list[int]()
            count = min(_ANSWER_TOKENS, spec.sampling.max_tokens - 1)
            self._expected.append(_distributions(original, prompt, answer, count))
            self._texts.append((prompt, answer))
            if sum(map(len, self._expected)) >= _MAX_POSITIONS:
                break
        if not self._texts:
            raise LoadError(
                f"the model refuses every sample, such as {self.refused[0]}"
            )
        self.sample_count = len(self._texts)

    @classmethod
    def against(
        cls, original: Verified, samples: Sequence[SampleRequest]
    ) -> "NextTokenJudge":
        task = original.task()
        assert task
        with decoder_of(original) as decoder:
            return cls(task, decoder, samples)

    def judge(self, variant: Verified) -> Agreement:
        divergences = []
        are_same = []
        with decoder_of(variant) as decoder:
            for (prompt, answer), expected in zip(
                self._texts, self._expected, strict=True
            ):
                actual = _distributions(decoder, prompt, answer, len(answer))
                # A token that both rule out has minus infinity on both sides.
                gaps = np.subtract(
                    expected, actual, np.zeros_like(actual), where=expected != actual
                )
                divergences.append((np.exp(expected) * gaps).sum(-1))
                are_same.append(expected.argmax(-1) == actual.argmax(-1))
        divergence = float(np.nan_to_num(np.concatenate(divergences), nan=1e9).mean())
        worst = max(float(np.nan_to_num(each, nan=1e9).mean()) for each in divergences)
        same = float(np.concatenate(are_same).mean())
        return Agreement(
            "1 - KL divergence",
            mean=max(1 - divergence, 0),
            worst=max(1 - worst, 0),
            floor=same,
            kl_divergence=divergence,
            same_next_token=same,
        )


@contextlib.contextmanager
def decoder_of(verified: Verified) -> Iterator[Decoder]:
    spec = verified.spec()
    plan = spec.verification.generation
    assert plan
    workspace = spec.open_workspace()
    engine = ModelRunner(spec.name, plan, spec.tuning, workspace, PROMPT_TOKENS)
    with contextlib.closing(engine):
        yield engine.decoder


def _distributions(
    decoder: Decoder, prompt: Prompt, answer: list[int], count: int
) -> Array:
    """Returns a row for each position that is judged, and fills `answer` up to `count`
    tokens.
    """
    cache, logits = decoder.prefill(prompt, gives_all_logits=True)
    rows = [logits]
    for index in range(count):
        if index == len(answer):
            answer.append(int(rows[-1][-1].argmax()))
        rows.append(decoder.step(cache, [answer[index]]))
    judged = np.concatenate(rows)
    # A model attends to its first token when it needs none, and gives it huge
    # activations for that. Any rounding upsets what it predicts from that token alone.
    is_sink = not decoder.layout.has_encoder and len(judged) > 1
    return log_softmax(judged[1:] if is_sink else judged)
