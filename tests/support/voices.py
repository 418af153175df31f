"""A tiny Piper voice. It holds each phoneme's id as a level, for 400 samples."""

import ctypes.util
import json
import string

import numpy as np
import pytest

from tests.support import graphs
from tests.support.generators import Writer
from tests.support.graphs import tensor

RATE = 16000
SAMPLES_PER_ID = 400
# The voice gives NaN for this character.
BROKEN = "#"
SYMBOLS = f"_^$ ,.{string.ascii_lowercase}{BROKEN}"
needs_espeak = pytest.mark.skipif(
    not ctypes.util.find_library("espeak-ng"), reason="espeak-ng is not installed"
)


def _graph(has_speakers):
    w = Writer()
    op = w.op
    levels = np.arange(len(SYMBOLS), dtype="f")
    levels[-1] = np.nan
    x = op("Unsqueeze", op("Gather", levels, "input"), [2])
    inputs = [
        tensor("input", "INT64", ["n", "t"]),
        tensor("input_lengths", "INT64", ["n"]),
        tensor("scales", shape=[3]),
    ]
    # Each speaker has a higher level than the one before.
    x = op("Mul", x, op("Sign", op("Cast", "input_lengths", to=1)))
    if has_speakers:
        inputs.append(tensor("sid", "INT64", ["n"]))
        x = op("Add", x, op("Cast", "sid", to=1))
    count = op("Mul", op("Gather", "scales", [1]), SAMPLES_PER_ID / 2)
    shape = op("Concat", [1, 1], op("Cast", count, to=7), axis=0)
    x = op("Reshape", op("Expand", x, shape), [1, 1, -1])
    doubling = np.float32([[[0, 1, 1, 0]]])
    x = op("ConvTranspose", op("LeakyRelu", x), doubling, strides=[2], pads=[1, 1])
    op("Conv", x, np.float32([[[0, 1, 0]]]), pads=[1, 1], name="output")
    return w.model(inputs, ["output"])


def save(folder, file="voice.onnx", **changes):
    """The keywords go to its JSON file."""
    values = {
        "audio": {"sample_rate": RATE},
        "phoneme_type": "text",
        "phoneme_id_map": {symbol: [n] for n, symbol in enumerate(SYMBOLS)},
        **changes,
    }
    graphs.save(folder, _graph("num_speakers" in values), file)
    (folder / f"{file}.json").write_text(json.dumps(values))
    return folder


def symbols_in(samples, loudest):
    """Reads one sentence's samples back. `loudest` is its symbol of the highest id."""
    levels = samples[SAMPLES_PER_ID // 2 :: SAMPLES_PER_ID] / 32767
    return "".join(SYMBOLS[round(n)] for n in levels * SYMBOLS.index(loudest))
