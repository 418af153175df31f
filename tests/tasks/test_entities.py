"""Words, labels and offsets, with the kinds of tokenizer that real models have."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import hub
from tests.support.graphs import model, node, tensor
from tests.support.tasks import Steps

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
FRAME = ("[SEP]", 3), ("[CLS]", 2)


def word_piece(pieces):
    vocabulary = {piece: number for number, piece in enumerate([*SPECIALS, *pieces])}
    made = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(*FRAME)
    return made


def sentence_piece(pieces):
    scored = [(piece, -1.0) for piece in [*SPECIALS, *pieces]]
    made = Tokenizer(models.Unigram(scored, unk_id=1))
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.post_processor = processors.BertProcessing(*FRAME)
    return made


def roberta(pieces):
    vocabulary = {piece: number for number, piece in enumerate([*SPECIALS, *pieces])}
    made = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.post_processor = processors.RobertaProcessing(*FRAME, add_prefix_space=False)
    return made


@pytest.fixture
def save(tmp_path, open_model):
    numbers = itertools.count()

    def save_and_open(tokenizer, tables, shape, **files):
        """Each output is a row of its table for each token."""
        nodes = [node("Gather", f"{name}_table input_ids", name) for name in tables]
        constants = {f"{name}_table": np.float32(rows) for name, rows in tables.items()}
        outputs = [tensor(name, shape=shape) for name in tables]
        graph = model(nodes, hub.TOKENS, outputs, **constants)
        folder = hub.save(tmp_path / str(next(numbers)), graph, **files)
        tokenizer.save(str(folder / "tokenizer.json"))
        return Steps(open_model(folder / "model.onnx"), folder)

    return save_and_open


@pytest.fixture
def tagger(save):
    def make(new_tokenizer, labels, **files):
        """`labels` has each piece's. The later a piece comes, the surer its label."""
        names = ["O", *sorted(set(labels.values()) - {"O"})]
        classes = [names.index(x) for x in ["O"] * 4 + list(labels.values())]
        table = np.eye(len(names))[classes] * np.linspace(3, 4, len(classes))[:, None]
        config = {
            "architectures": ["BertForTokenClassification"],
            "id2label": dict(enumerate(names)),
            "max_position_embeddings": 16,
        }
        shape = ["n", "t", len(names)]
        task = save(
            new_tokenizer(labels), {"logits": table}, shape, config=config, **files
        )

        def find(text, **parameters):
            found = task(parameters, text_input=[text])
            pairs = zip(found["word"], found["label"], strict=True)
            return [f"{word.decode()}/{label.decode()}" for word, label in pairs]

        return find

    return make


PIECES = {"in": "O", "T": "B-LOC", "##rond": "B-LOC", "##he": "B-ORG", "##im": "O"}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (None, ["Trondhe/LOC"]),
        ("average", ["Trondhe/LOC"]),
        ("max", ["Trondhe/ORG"]),
        ("simple", ["T/LOC", "rond/LOC", "he/ORG"]),
        ("none", ["T/B-LOC", "rond/B-LOC", "he/B-ORG"]),
    ],
)
def test_an_entity_is_whole_words_unless_asked_otherwise(tagger, strategy, expected):
    find = tagger(word_piece, PIECES)
    assert find("in Trondhe", aggregation_strategy=strategy) == expected


def test_no_window_cuts_a_word(tagger):
    find = tagger(word_piece, PIECES)

    @given(st.lists(st.sampled_from(["in", "inrondhe", "Trondheim"]), max_size=30))
    def check(words):
        assert find(" ".join(words)) == ["Trondheim/LOC"] * words.count("Trondheim")

    check()


@pytest.mark.parametrize("prefixes", ["BIES", "BILU", "BMES"])
def test_labels_may_mark_the_end_and_a_single_word(tagger, prefixes):
    labels = {word: f"{p}-given-name" for word, p in zip("abcd", prefixes, strict=True)}
    find = tagger(word_piece, labels | {"e": "date-of-birth"})
    assert find("a b c d d c b e e") == [
        *(f"{words}/given-name" for words in ("a b c", "d", "d", "c", "b")),
        "e e/date-of-birth",
    ]


def test_a_prefix_space_in_the_config_moves_no_offset(tagger):
    options = {"add_prefix_space": True}
    find = tagger(roberta, {"ĠAda": "B-PER", "Ġmet": "O"}, tokenizer_config=options)
    assert find("Ada met Ada") == ["Ada/PER"] * 2


def test_sentence_piece_leaves_punctuation_out_of_a_name(tagger):
    labels = dict.fromkeys(["▁", "▁(", ")", ",", "'", "Brien", "は", "に"], "O")
    labels |= {"▁O": "B-PER", "Oslo": "B-LOC", "東京": "B-LOC"}
    find = tagger(sentence_piece, labels)
    assert find("O'Brien, (Oslo) は東京に") == ["O'Brien/PER", "Oslo/LOC", "東京/LOC"]


def test_an_answer_in_a_script_without_spaces_is_only_its_span(save):
    pieces = ["▁", "首都", "は", "東京", "です", "。"]
    scores = [9 * (piece == "東京") for piece in [*SPECIALS, *pieces]]
    tables = {"start_logits": scores, "end_logits": scores}
    reader = save(sentence_piece(pieces), tables, ["n", "t"], config={})
    found = reader(question=["首都は"], context=["首都は東京です。"])
    assert found["answer"][0].decode() == "東京"
    assert (found["start"][0], found["end"][0]) == (3, 5)
