"""Compare the served examples with the libraries that their models come from.

Needs `make resnet embeddings summaries`, and `make serve` running.
"""

import io
import sys

import numpy as np
import requests
import skimage.data
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

MODELS = "http://127.0.0.1:8086/v2/models"
ARTICLE = (
    "The town council voted on Tuesday to rebuild the old stone bridge, which has been "
    "closed since the spring floods. The work will cost 4 million euros and take two "
    "years. Until then, a ferry will carry people and bicycles across the river every "
    "twenty minutes. Shop owners on the east bank say that they have lost a third of "
    "their customers, and have asked the council for help with their rent."
)
TEXTS = ["A cat sleeps.", "", "Où est la gare ? 日本語", ARTICLE, ARTICLE * 6]


def generate(model: str, **request: object) -> dict:
    reply = requests.post(f"{MODELS}/{model}/generate", timeout=120, **request)
    reply.raise_for_status()
    return reply.json()


def same_labels() -> bool:
    classify = transformers.pipeline("image-classification", "microsoft/resnet-50")
    agreed = []
    for name in ("chelsea", "coffee", "rocket", "astronaut", "camera", "coins"):
        file = io.BytesIO()
        Image.fromarray(getattr(skimage.data, name)()).save(file, "JPEG")
        ours, theirs = (
            generate("resnet", data=file.getvalue()),
            classify(Image.open(file))[0],
        )
        print(f"{name}: {ours['label'][0]} {ours['score'][0]:.3f}; theirs {theirs}")
        agreed.append(ours["label"][0] == theirs["label"])
    return all(agreed)


def same_embeddings() -> bool:
    theirs = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
    ours = generate("embeddings", json={"text_input": TEXTS})["embedding"]
    lowest = (np.reshape(ours, theirs.shape) * theirs).sum(axis=1).min()
    print(f"lowest cosine: {lowest:.6f}")
    return lowest >= 0.999


def same_summaries() -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    t5 = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    texts, theirs = [ARTICLE, ARTICLE[:200], ARTICLE * 3], []
    for text in texts:
        tokens = tokenizer(f"summarize: {text}", return_tensors="pt")
        (ids,) = t5.generate(**tokens, max_new_tokens=60, do_sample=False)
        theirs.append(
            tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )
    ours = generate("summaries", json={"text_input": texts, "max_tokens": 60})
    print(*ours["text_output"], sep="\n")
    return ours["text_output"] == theirs


results = [same_labels(), same_embeddings(), same_summaries()]
print(f"labels, embeddings and summaries agree: {list(map(bool, results))}")
sys.exit(not all(results))
