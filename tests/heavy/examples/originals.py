"""Compares a server's models with the libraries that they come from.

It runs in the environment that has PyTorch. Its arguments are the server's URL, and
then NAME,SOURCE,TASK for each model.
"""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import requests
import skimage.data
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

URL = sys.argv[1]
LEAST_COSINE, SCORE_TOLERANCE = 0.9999, 0.001
ARTICLE = (
    "The town council voted on Tuesday to rebuild the old stone bridge, which has been "
    "closed since the spring floods. The work will cost 4 million euros and take two "
    "years. Until then, a ferry will carry people and bicycles across the river every "
    "twenty minutes. Shop owners on the east bank say that they have lost a third of "
    "their customers, and have asked the council for help with their rent. "
)
# The long ones pass 128, 256 and 512 tokens, and each ends differently.
TEXTS = [
    *(
        "A cat sleeps.",
        "",
        " ",
        "What a dull, dreadful film!",
        "Où est la gare ? 日本語 🙂",
    ),
    *(ARTICLE, ARTICLE * 2 + "I loved it.", ARTICLE * 4 + "Awful.", ARTICLE * 90),
]
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut", "camera", "coins")


def post(path, **request):
    reply = requests.post(URL + path, timeout=300, **request)
    assert reply.ok, reply.text
    return reply.json()


def generate(model, **body):
    return post(f"/v2/models/{model}/generate", json=body)


def judge_classes(labels, scores, theirs):
    """`theirs` has a list of labels with their scores for each input."""
    flat = [entry for entries in theirs for entry in entries]
    error = np.abs(np.subtract(scores, [entry["score"] for entry in flat])).max()
    are_same = labels == [entry["label"] for entry in flat]
    return (
        are_same and error <= SCORE_TOLERANCE,
        f"same labels: {are_same}; scores within {error:.1e}",
    )


def embeddings(name, source):
    theirs = SentenceTransformer(source).encode(TEXTS)
    body = {"model": name, "input": TEXTS, "truncate": True}
    data = post("/v1/embeddings", json=body)["data"]
    ours = np.array([entry["embedding"] for entry in data])
    lengths = [np.linalg.norm(vectors, axis=1) for vectors in (ours, theirs)]
    cosine = ((ours * theirs).sum(axis=1) / np.prod(lengths, axis=0)).min()
    is_as_long = np.allclose(*lengths, rtol=SCORE_TOLERANCE)
    return cosine >= LEAST_COSINE and is_as_long, f"lowest cosine {cosine:.7f}"


def rerank(name, source):
    model, errors, are_same = CrossEncoder(source), [], True
    for query in ("When will the bridge open?", "", "Où dort le chat ?", ARTICLE * 5):
        theirs = model.predict([(query, text) for text in TEXTS])
        body = {"query": query, "documents": TEXTS, "truncate": True}
        errors.append(np.abs(generate(name, **body)["score"] - theirs).max())
        results = post("/v2/rerank", json={"model": name, **body})["results"]
        # Texts with the same tokens tie.
        steps = np.diff(theirs[[result["index"] for result in results]])
        are_same &= bool(steps.max() <= 1e-4)
    endings = ["Nothing else was decided.", "The cat sleeps on the warm windowsill."]
    documents = [ARTICLE * 12 + ending for ending in endings]
    body = {"model": name, "query": "Where does the cat sleep?", "documents": documents}
    best, other = post("/v2/rerank", json=body)["results"]
    reads_all = (
        best["index"] == 1 and best["relevance_score"] > other["relevance_score"]
    )
    summary = (
        f"same order: {are_same}; scores within {max(errors):.1e}; "
        f"finds an answer at a long document's end: {reads_all}"
    )
    return are_same and reads_all and max(errors) <= SCORE_TOLERANCE, summary


def text_classes(name, source):
    classify = transformers.pipeline("text-classification", source)
    ours = generate(name, text_input=TEXTS, truncate=True)
    others = [ARTICLE * 3] * len(TEXTS)
    pairs = generate(name, text_input=TEXTS, text_pair=others, truncate=True)
    inputs = [*TEXTS, *({"text": text, "text_pair": ARTICLE * 3} for text in TEXTS)]
    theirs = classify(inputs, top_k=None, truncation=True)
    return judge_classes(
        ours["label"] + pairs["label"], ours["score"] + pairs["score"], theirs
    )


def image_classes(name, source):
    classify = transformers.pipeline("image-classification", source)
    labels, scores, theirs = [], [], []
    for photograph in PHOTOGRAPHS:
        file = io.BytesIO()
        Image.fromarray(getattr(skimage.data, photograph)()).save(file, "JPEG")
        ours = post(f"/v2/models/{name}/generate", data=file.getvalue())
        labels, scores = labels + ours["label"], scores + ours["score"]
        theirs.append(classify(Image.open(file)))
    return judge_classes(labels, scores, theirs)


def generation(name, source):
    """Eight callers, with prompts and answers of different lengths."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    has_encoder = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    kind = "AutoModelForSeq2SeqLM" if has_encoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(source, dtype="float32")
    texts = [ARTICLE * 3, *(ARTICLE[:size] for size in (400, 250, 130, 60, 20))]
    texts += ["Où est la gare ? 日本語 🙂", "A cat sleeps."]
    calls, theirs = [], []
    for index, text in enumerate(texts):
        count = 30 + 13 * index
        if has_encoder:
            task = "translate English to French" if index % 2 else "summarize"
            path, body = "/v1/completions", {"prompt": f"{task}: {text}"}
            tokens = tokenizer(body["prompt"], return_tensors="pt")
        else:
            messages = [{"role": "user", "content": f"Write a story from this: {text}"}]
            path, body = "/v1/chat/completions", {"messages": messages}
            tokens = tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=True,
                return_dict=True,
                return_tensors="pt",
            )
        (ids,) = model.generate(**tokens, max_new_tokens=count)
        sent = tokens["input_ids"].shape[1]
        made = ids[1 if has_encoder else sent :]
        theirs.append(
            (tokenizer.decode(made, skip_special_tokens=True), sent, len(made))
        )
        calls.append((path, {"model": name, "max_tokens": count, **body}))

    def ask(call):
        reply = post(call[0], json=call[1])
        (choice,), usage = reply["choices"], reply["usage"]
        text = choice["text"] if has_encoder else choice["message"]["content"]
        return text, usage["prompt_tokens"], usage["completion_tokens"]

    with ThreadPoolExecutor(len(calls)) as pool:
        # With a salt of its own, a request finds nothing in the prefix cache.
        salted = [
            [
                (path, body | {"cache_salt": f"{turn}.{number}"})
                for number, (path, body) in enumerate(calls)
            ]
            for turn in range(2)
        ]
        alone = list(map(ask, salted[0])) == theirs
        together = all(
            list(pool.map(ask, each)) == theirs
            for each in (salted[1], salted[0], calls)
        )
    usage = post(calls[0][0], json=calls[0][1])["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    beams, error = beams_and_scores(name, model, tokenizer, [c[1] for c in calls[1:6]])
    is_right = alone and together and (has_encoder or cached) and beams
    return is_right and error <= SCORE_TOLERANCE, (
        f"{sum(made for _, _, made in theirs)} greedy tokens; the same alone: {alone}, "
        f"and with {len(calls)} callers and up to {cached} cached tokens: {together}; "
        f"the same beams: {beams}; log-probabilities within {error:.1e}"
    )


def beams_and_scores(name, model, tokenizer, bodies):
    has_encoder = model.config.is_encoder_decoder
    searches = [
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 2, "length_penalty": 0.5, "early_stopping": "never"},
        {"num_beams": 4, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"num_beams": 5, "length_penalty": 0.0},
    ]
    asked, theirs, errors = [], [], []
    for body, search in zip(bodies, searches, strict=True):
        prompt = body.get("prompt") or tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        tokens = tokenizer(prompt, return_tensors="pt")
        start = 1 if has_encoder else tokens["input_ids"].shape[1]
        made = model.generate(**tokens, max_new_tokens=30, **search)[:, start:]
        theirs.append(tokenizer.batch_decode(made, skip_special_tokens=True))
        asked.append({"model": name, "prompt": prompt, "max_tokens": 30, **search})
        ids = model.generate(**tokens, max_new_tokens=8)
        given = (
            {"decoder_input_ids": ids, **tokens} if has_encoder else {"input_ids": ids}
        )
        rows = model(**given).logits[0, :-1].log_softmax(-1).detach().numpy()
        scoring = {
            "prompt": prompt,
            "max_tokens": 8,
            "logprobs": 1,
            "echo": not has_encoder,
        }
        (choice,) = post("/v1/completions", json={"model": name, **scoring})["choices"]
        ours = choice["logprobs"]["token_logprobs"][not has_encoder :]
        errors.append(np.abs(rows[range(len(rows)), ids[0, 1:]] - ours).max())

    def search(body):
        return [c["text"] for c in post("/v1/completions", json=body)["choices"]]

    with ThreadPoolExecutor(len(asked)) as pool:
        are_same = all(list(each(search, asked)) == theirs for each in (map, pool.map))
    return are_same, max(errors)


COMPARISONS = {
    "text_embedding": embeddings,
    "rerank": rerank,
    "text_classification": text_classes,
    "image_classification": image_classes,
    "text_generation": generation,
}

if __name__ == "__main__":
    passed = []
    for argument in sys.argv[2:]:
        name, source, task = argument.split(",")
        is_right, summary = COMPARISONS[task](name, source)
        print(f"{source}, {task}: {summary}{'' if is_right else '. WRONG'}", flush=True)
        passed.append(is_right)
    sys.exit(not all(passed))
