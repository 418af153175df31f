"""Synthetic texts, images and audio of a typical size."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..core.tensors import Tensors, TensorSpec

# A generator uses these parameters for a sample that has none. Decoding is greedy, so
# that two variants of the model can be compared.
GENERATING = {"max_tokens": 32, "temperature": 0}
_SENTENCES = (
    "The library on the market square will stay open until nine on Fridays.",
    "After a dry summer, the river was so low that the ferry could not run.",
    "She repaired the clock with a spring that she had found in an old camera.",
    "Most of the guests arrived by train, and walked the last mile in the rain.",
)
# These have about 15 to 130 tokens, and 50 on average.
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


def sample_image() -> bytes | None:
    try:
        from PIL import Image
    except ImportError:
        return None
    colours = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((640, 480)).save(file, "JPEG")
    return file.getvalue()


def sample_audio() -> list[bytes]:
    """English sentences of about five seconds, spoken by Piper's LJSpeech voice.

    Noise would not do: on that, Whisper often repeats itself up to its limit.
    """
    folder = Path(__file__).with_name("sample_speech")
    return [path.read_bytes() for path in sorted(folder.glob("*.ogg"))]
