"""As `originals.py`, for speech, entities, answers, zero-shot labels and pictures."""

import base64
import difflib
import functools
import io
import re
import sys
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests
import scipy.signal
import skimage.data
import transformers
from PIL import Image

from tests.support import speech

URL, SPEECH = sys.argv[1], Path(__file__).parents[3] / ".cache/speech"
LEAST_COSINE, SCORE_TOLERANCE, PIXEL_TOLERANCE = 0.9999, 0.002, 1.5
SHORT = (
    "Ada Lovelace met Charles Babbage in London, and later wrote to the Royal Society."
)
FOREIGN = (
    "🙂 日本語 Zoë Müller moved from São Paulo to Zürich, where she works for Nestlé."
)
LONG = f"{speech.TEXTS['long']} {SHORT} " * 3 + FOREIGN


def post(path, **request):
    reply = requests.post(URL + path, timeout=600, **request)
    assert reply.ok, reply.text
    return reply.json()


def generate(model, **body):
    """A flat reply has a lone value without its list."""
    reply = post(f"/v2/models/{model}/generate", json=body)
    return {key: v if isinstance(v, list) else [v] for key, v in reply.items()}


def in_a_crowd(ask, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(ask, cases))


def judge(ours, theirs):
    """Lists of rows, whose last value is a score. The rest must be equal."""
    are_same = [row[:-1] for row in ours] == [row[:-1] for row in theirs]
    if not are_same:
        return False, f"ours {ours}, theirs {theirs}"
    error = max(abs(a[-1] - b[-1]) for a, b in zip(ours, theirs, strict=True))
    return error <= SCORE_TOLERANCE, f"{len(ours)} equal; scores within {error:.1e}"


def token_classification(name, source):
    texts = [SHORT, FOREIGN, LONG, "Sigrid Undset never lived in Trondheim.", ""]
    keys = ("start", "end", "score")
    ours = []
    theirs = []
    for strategy in ("first", "simple", "average", "max"):
        original = transformers.pipeline(
            "ner", source, aggregation_strategy=strategy, stride=128
        )
        options = {} if strategy == "first" else {"aggregation_strategy": strategy}
        ask = functools.partial(generate, name, **options)
        replies = in_a_crowd(lambda text, ask=ask: ask(text_input=text), texts)
        for text, reply in zip(texts, replies, strict=True):
            ours += zip(reply["label"], *map(reply.get, keys), strict=True)
            theirs += [(e["entity_group"], *map(e.get, keys)) for e in original(text)]
            spans = zip(reply["start"], reply["end"], strict=True)
            assert reply["word"] == [text[start:end] for start, end in spans]
    return judge(ours, theirs)


def question_answering(name, source):
    original = transformers.pipeline("question-answering", source)
    pairs = [
        ("Whom did Ada meet?", SHORT),
        ("Where does Zoë work?", FOREIGN),
        ("Where did Zoë Müller move from?", LONG),
        ("What did my grandmother keep?", LONG),
    ]
    keys = ("answer", "start", "end", "score")
    replies = in_a_crowd(lambda p: generate(name, question=p[0], context=p[1]), pairs)
    ours = [tuple(reply[key][0] for key in keys) for reply in replies]
    return judge(
        ours, [tuple(map(original(question=q, context=c).get, keys)) for q, c in pairs]
    )


def zero_shot_classification(name, source):
    original = transformers.pipeline("zero-shot-classification", source)
    labels, ours, theirs = ["history", "cooking", "déménagement"], [], []
    cases = [
        (SHORT, {}),
        (FOREIGN, {"multi_label": True}),
        (SHORT, {"hypothesis_template": "It is about {}!"}),
        (LONG * 2, {}),
    ]

    def ask(case):
        return generate(
            name, text_input=case[0], candidate_labels=labels, truncate=True, **case[1]
        )

    for (text, options), reply in zip(cases, in_a_crowd(ask, cases), strict=True):
        found = original(text, labels, **options)
        ours += zip(reply["label"], reply["score"], strict=True)
        theirs += zip(found["labels"], found["scores"], strict=True)
    return judge(ours, theirs)


def photographs():
    """Wide, tall, grey, tiny and large ones, each as a picture and as base64."""
    pictures = [
        Image.fromarray(getattr(skimage.data, n)())
        for n in ("chelsea", "astronaut", "camera", "coffee")
    ]
    pictures += [
        pictures[0].resize((60, 40)),
        pictures[1].crop((120, 0, 330, 512)).resize((1050, 2560)),
    ]
    for picture in pictures:
        picture.save(file := io.BytesIO(), "PNG")
        yield picture, base64.b64encode(file.getvalue()).decode()


def image_embedding(name, source):
    original, cosines = (
        transformers.pipeline("image-feature-extraction", source, pool=True),
        [],
    )
    for picture, file in photographs():
        a, b = (
            np.array(generate(name, image=file)["embedding"]),
            np.ravel(original(picture)),
        )
        cosines.append(a @ b / max(a @ a, b @ b))
    return min(cosines) >= LEAST_COSINE, f"least cosine {min(cosines):.7f}"


def object_detection(name, source):
    original, ours, theirs, error = (
        transformers.pipeline("object-detection", source),
        [],
        [],
        0,
    )
    for picture, file in photographs():
        reply = generate(name, image=file, threshold=0.6)
        found = sorted(
            original(picture, threshold=0.6), key=lambda each: -each["score"]
        )
        ours += zip(reply["label"], reply["score"], strict=True)
        theirs += [(each["label"], each["score"]) for each in found]
        boxes = [side for each in found for side in each["box"].values()]
        if len(boxes) == len(reply["box"]):
            error = max(error, np.abs(np.subtract(boxes, reply["box"])).max(initial=0))
    is_right, words = judge(ours, theirs)
    return (
        is_right and error <= PIXEL_TOLERANCE,
        f"{words}; boxes within {error:.2f} pixels",
    )


def at_16_khz(name):
    """The samples and their file, so that no resampler makes a difference."""
    with wave.open(str(SPEECH / f"{name}.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
        samples = scipy.signal.resample_poly(
            samples * 0.8, 16000, sound.getframerate()
        ).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    return samples.astype(np.float32) / 32768, file.getvalue()


def wrong_words(text, truth):
    a, b = (re.findall(r"\w+", each.lower()) for each in (text, truth))
    changes = difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
    return sum(max(j - i, n - m) for tag, i, j, m, n in changes if tag != "equal")


def speech_recognition(name, source):
    pipeline = transformers.pipeline("automatic-speech-recognition", source)
    hint = "Nobody, Fridays"
    prompt = pipeline.tokenizer.get_prompt_ids(hint, return_tensors="pt")
    cases = [
        ("short", "transcriptions", {}, {}),
        ("short", "transcriptions", {"response_format": "verbose_json"}, {}),
        ("short", "transcriptions", {"prompt": hint}, {"prompt_ids": prompt}),
        ("spanish", "transcriptions", {}, {}),
        ("spanish", "transcriptions", {"language": "it"}, {"language": "it"}),
        ("spanish", "translations", {}, {"task": "translate"}),
        ("long", "transcriptions", {"response_format": "verbose_json"}, {}),
    ]

    def ask(case):
        sound, route, fields, _ = case
        files = {"file": at_16_khz(sound)[1]}
        return post(f"/v1/audio/{route}", data={"model": name, **fields}, files=files)[
            "text"
        ]

    def original(case):
        sound, _, _, options = case
        options = {"task": "transcribe", "num_beams": 1, **options}
        found = pipeline(
            at_16_khz(sound)[0], return_timestamps=True, generate_kwargs=options
        )
        return found["text"].strip()

    alone, theirs = list(map(ask, cases)), list(map(original, cases))
    if alone != in_a_crowd(ask, cases) or alone[:-1] != theirs[:-1]:
        return False, f"ours {alone}, theirs {theirs}"
    # The two cut a long sound in different places, so the spoken text is the judge.
    errors = [wrong_words(each[-1], speech.TEXTS["long"]) for each in (alone, theirs)]
    return errors[0] <= errors[1] + 2, (
        f"{len(cases) - 1} equal texts, such as {alone[3]!r}; of the long one's "
        f"{len(speech.TEXTS['long'].split())} words, we get {errors[0]} wrong and "
        f"transformers {errors[1]}"
    )


def main():
    transformers.logging.set_verbosity_error()
    failed = False
    for name, source, task in (argument.split(",") for argument in sys.argv[2:]):
        is_right, words = globals()[task](name, source)
        print(f"{name}: {'agrees' if is_right else 'DIFFERS'}: {words}", flush=True)
        failed |= not is_right
    sys.exit(failed)


if __name__ == "__main__":
    main()
