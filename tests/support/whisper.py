"""A tiny Whisper with windows of two seconds, and sound files for it.

It hears whether a sound is low or high. It takes a low one for English, and writes
" aé" for it. A high one is German, and becomes " bé".
"""

import io
import itertools

import av
import numpy as np
from tokenizers import Tokenizer, decoders, models

from tests.support import graphs, hub
from tests.support.generators import HEAD, KV_HEADS, WIDTH, Writer, ids, weights
from tests.support.graphs import tensor

SPECIAL = "endoftext startoftranscript en de translate transcribe startofprev nospeech"
END, START, EN, DE, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMES = range(
    256, 265
)
ZERO, FRAMES, POSITIONS, RATE = 265, 200, 64, 16000
SIZE = ZERO + FRAMES // 2 + 1
LOW, HIGH = 300, 3000


def _encoder():
    w = Writer()
    op = w.op
    low, high = (
        op("ReduceMax", op("Slice", "input_features", [at], [at + 40], [1]), [1, 2])
        for at in (0, 40)
    )
    side = op("Tanh", op("Mul", op("Sub", low, high), 20.0))
    op("Mul", side, np.ones((FRAMES // 2, WIDTH), "f"), name="last_hidden_state")
    return w.model(
        [tensor("input_features", shape=["n", 80, FRAMES])], ["last_hidden_state"]
    )


def _listening(w, order, heard):
    """A cross-attention in which the token at position p hears frame 8 p."""
    op = w.op
    positions = op("Unsqueeze", op("Cast", order, to=1), [1])
    offsets = op("Sub", np.arange(FRAMES // 2, dtype="f"), op("Mul", positions, 8.0))
    scores = op("Mul", op("Mul", offsets, offsets), np.full((1, 4, 1, 1), -0.02, "f"))
    return op(
        "ReduceMean", op("MatMul", op("Softmax", scores), heard), [1, 3], keepdims=0
    )


def _decoder(has_cache, listens=False):
    """As Whisper's, it counts its positions from the length of its cache."""
    w = Writer()
    op, inputs, outputs, own = w.op, [ids("input_ids")], ["logits"], []
    known = w.size("past_key_values.0.decoder.key", 2) if has_cache else 0
    order = op("Range", known, op("Add", w.size("input_ids", 1), known), 1)
    places = op(
        "Gather", weights("places", POSITIONS, WIDTH), op("Unsqueeze", order, [0])
    )
    x = op("Add", op("Gather", weights("words", SIZE, WIDTH), "input_ids"), places)
    for part in ("key", "value"):
        new, past = w.heads(x, part, KV_HEADS), f"past_key_values.0.decoder.{part}"
        if has_cache:
            inputs.append(tensor(past, shape=["n", KV_HEADS, "p", HEAD]))
            new = op("Concat", past, new, axis=2)
        own.append(new)
        outputs.append(op("Identity", new, name=f"present.0.decoder.{part}"))
    if has_cache:
        heard = "past_key_values.0.encoder.key"
        inputs.append(tensor(heard, shape=["n", 4, "s", HEAD]))
    else:
        inputs.append(tensor("encoder_hidden_states", shape=["n", "s", WIDTH]))
        heard = op(
            "Reshape",
            "encoder_hidden_states",
            [0, 4, -1, HEAD],
            name="present.0.encoder.key",
        )
        outputs.append(heard)
    bias, sides = np.full((SIZE, SIZE), -40, "f"), np.zeros(SIZE, "f")
    sides[[EN, ord("a")]], sides[[DE, ord("b")]] = 8, -8
    steps = [
        [TRANSLATE, TRANSCRIBE],
        [ZERO],
        [32],
        [*b"ab"],
        *zip("é".encode()),
        [ZERO + 50],
        [END],
    ]
    for before, after in [
        ([START], [EN, DE]),
        ([NO_TIMES], [32]),
        *itertools.pairwise(steps),
    ]:
        bias[np.ix_(before, after)] = 0
    x = w.attend(x, *own, w.hide(op("GreaterOrEqual", w.distances(own[0]), 0)))
    free = op("MatMul", x, weights("head", WIDTH, SIZE) / 40)
    side = op("Squeeze", op("ReduceMean", heard, [1, 2, 3]), [3])
    if listens:
        side = op("Unsqueeze", _listening(w, order, heard), [2])
    op(
        "Add",
        op("Add", free, op("Mul", side, sides)),
        op("Gather", bias, "input_ids"),
        name="logits",
    )
    return w.model(inputs, outputs)


def tokenizer():
    spelt = {f"<0x{byte:02X}>": byte for byte in range(256)}
    made = Tokenizer(models.BPE(spelt, [], byte_fallback=True))
    made.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    made.add_special_tokens(
        [f"<|{word}|>" for word in [*SPECIAL.split(), "notimestamps"]]
    )
    return made


def save(folder, has_cache=True, **defaults):
    """The keywords go to generation_config.json."""
    graphs.save(folder, _encoder(), "encoder_model.onnx")
    graphs.save(
        folder, _decoder(False, "alignment_heads" in defaults), "decoder_model.onnx"
    )
    if has_cache:
        graphs.save(folder, _decoder(True), "decoder_with_past_model.onnx")
    tokenizer().save(str(folder / "tokenizer.json"))
    return hub.write(
        folder,
        config={"model_type": "whisper", "max_target_positions": POSITIONS},
        generation_config={"is_multilingual": True, **defaults},
    )


def syllables(hertz, seconds=1.5, rate=RATE):
    """A tone that swells and fades twice a second, as no hum does."""
    times = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * times) * np.sin(2 * np.pi * times) ** 4


def encoded(samples, form="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    with av.open(file := io.BytesIO(), "w", format=form) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None].astype("f"), "flt", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def with_tracks(tracks, default):
    """A Matroska file. `default` is the number of the track that it marks, or None."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        streams = [
            container.add_stream("flac", rate=RATE, layout="mono") for _ in tracks
        ]
        for number, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition(int(number == default))
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None].astype("f"), "flt", "mono")
            frame.sample_rate = RATE
            frame.pts = 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
