"""Tiny models with the files that a Hugging Face folder has."""

import json

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support import graphs
from tests.support.graphs import longs, model, node, tensor

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "A"]
TOKENS = [
    tensor(n, "INT64", ["n", "t"])
    for n in ("input_ids", "attention_mask", "token_type_ids")
]
ONE_HOT = np.eye(len(WORDS), dtype=np.float32)


def write(folder, **files):
    """Each keyword is the name of a JSON file. `pooling` is the one in 1_Pooling."""
    for name, values in files.items():
        path = folder / (
            "1_Pooling/config.json" if name == "pooling" else f"{name}.json"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    return folder


def modules(*kinds):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    return [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in zip(paths, ["Transformer", *kinds], strict=True)
    ]


def tokenizer():
    """As BERT's, with a length left over from its last use."""
    made = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    made.normalizer = normalizers.BertNormalizer(lowercase=False)
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    made.enable_truncation(5)
    return made


def save(folder, onnx_model, file="model.onnx", **files):
    graphs.save(folder, onnx_model, file)
    tokenizer().save(str(folder / "tokenizer.json"))
    return write(folder, **files)


def encoder(own_vector=False, masks=True):
    """Each token's vector is one-hot. The graph's own vector counts the tokens."""
    nodes = [node("Gather", "table input_ids", "last_hidden_state")]
    outputs = [tensor("last_hidden_state", shape=["n", "t", len(WORDS)])]
    if own_vector:
        nodes += _counts("sentence_embedding", "last_hidden_state", masks)
        outputs.append(tensor("sentence_embedding", shape=["n", len(WORDS)]))
    constants = {"one": longs(1), "two": longs(2)} if own_vector else {}
    return model(nodes, TOKENS, outputs, table=ONE_HOT, **constants)


def classifier(classes=3):
    """The logits count a, b and c, and twice as much in the second text of a pair."""
    nodes = [
        node("Gather", "table input_ids", "hot"),
        node("Gather", "weights token_type_ids", "weight"),
        node("Mul", "hot weight", "weighed"),
        *_counts("logits", "weighed", masks=True),
    ]
    return model(
        nodes,
        TOKENS,
        [tensor("logits", shape=["n", classes])],
        table=ONE_HOT[:, 4 : 4 + classes].copy(),
        weights=np.array([[1], [2]], np.float32),
        one=longs(1),
        two=longs(2),
    )


def save_tagger(folder):
    """An a starts a person, a b goes on with one, and a c is a place."""
    table = np.eye(4, dtype="f")[[0, 0, 0, 0, 1, 2, 3, 0]] * 4
    logits = [tensor("logits", shape=["n", "t", 4])]
    graph = model(
        [node("Gather", "table input_ids", "logits")], TOKENS, logits, table=table
    )
    config = {
        "architectures": ["BertForTokenClassification"],
        "id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"])),
        "max_position_embeddings": 16,
    }
    return save(folder, graph, config=config)


def _counts(result, vectors, masks):
    masking = [
        node("Cast", "attention_mask", "mask", to=1),
        node("Unsqueeze", "mask two", "column"),
        node("Mul", f"{vectors} column", "masked"),
    ]
    total = node(
        "ReduceSum", f"{'masked' if masks else vectors} one", result, keepdims=0
    )
    return [*masking, total] if masks else [total]


def texts(*items):
    return np.array([x.encode() if isinstance(x, str) else x for x in items], object)


def snapshot(cache, name):
    """Returns the empty folder of a model's main branch in the hub's cache."""
    home = cache / f"models--{name.replace('/', '--')}"
    commit = "a" * 40
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(commit)
    (folder := home / "snapshots" / commit).mkdir(parents=True)
    return folder
