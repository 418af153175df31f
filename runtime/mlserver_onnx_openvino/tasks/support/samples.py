"""Made-up texts, pictures and sounds of a usual size."""

import io
import wave
from collections.abc import Sequence

import numpy as np

from ...core.tensors import Tensors, TensorSpec

# How many tokens a generator makes for a sample that does not say. They are greedy, so
# that two forms of it can be compared.
GENERATING = {"max_tokens": 32, "temperature": 0}
_SENTENCES = (
    "The library on the market square will stay open until nine on Fridays.",
    "After a dry summer, the river was so low that the ferry could not run.",
    "She repaired the clock with a spring that she had found in an old camera.",
    "Most of the guests arrived by train, and walked the last mile in the rain.",
)
# About 15 to 130 tokens, and 50 on average.
SAMPLE_TEXTS = [
    " ".join((_SENTENCES * 2)[i % 4 :][:n])
    for i, n in enumerate((2, 1, 4, 2, 8, 1, 3, 5))
]


def filled(specs: Sequence[TensorSpec], content: bytes) -> Tensors:
    return {
        spec.name: np.full(
            [abs(size) for size in spec.shape or ()],
            content if spec.datatype == "BYTES" else 1,
            spec.dtype,
        )
        for spec in specs
    }


def sample_picture() -> bytes | None:
    try:
        from PIL import Image
    except ImportError:
        return None
    colours = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def sample_sound(seed: int) -> bytes:
    """A WAV file with five seconds of vowels, which is no language but no silence."""
    rate, random = 16000, np.random.default_rng(seed)
    times, syllables = np.arange(rate // 4) / rate, []
    for _ in range(20):
        tones = random.uniform(100, 160) * np.arange(1, 25)
        peaks = random.uniform((300, 900), (800, 2300))
        weights = np.exp(-(((tones[:, None] - peaks) / 120) ** 2)).sum(1)
        syllables.append(
            np.sin(2 * np.pi * np.outer(times, tones))
            @ weights
            * np.hanning(len(times))
        )
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((np.concatenate(syllables) * 5000).astype("<i2").tobytes())
    return file.getvalue()
