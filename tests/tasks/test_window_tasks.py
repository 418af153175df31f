"""Entities, answers and zero-shot labels, on tiny graphs that know three words."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.tasks.registry import TASKS
from tests.support import generators, graphs, hub
from tests.support.graphs import longs, model, node, tensor
from tests.support.hub import TOKENS, texts
from tests.support.task_models import save_reader
from tests.support.tasks import Steps

NLI = {
    "architectures": ["BertForSequenceClassification"],
    "id2label": {0: "ENTAILMENT", 1: "contradiction", 2: "neutral"},
    "max_position_embeddings": 20,
}


def rows(outputs, *names):
    return list(zip(*(outputs[name].tolist() for name in names), strict=True))


@pytest.fixture
def tagger(tmp_path, open_model):
    path = hub.save_tagger(tmp_path / "ner") / "model.onnx"
    return Steps(open_model(path), path.parent)


def test_entities_have_the_callers_own_characters(tagger):
    text = "🙂 日本  a b\tb é a a  c"
    found = tagger(text_input=[text, "", "b"])
    assert rows(found, "index", "label", "word", "start", "end") == [
        (0, b"PER", b"a b\tb", 6, 11),
        (0, b"PER", b"a", 14, 15),
        (0, b"PER", b"a", 16, 17),
        (0, b"LOC", b"c", 19, 20),
        (2, b"PER", b"b", 0, 1),
    ]
    assert np.allclose(found["score"], np.exp(4) / (np.exp(4) + 3))


def test_a_long_text_keeps_every_entity_whole(tagger):
    @given(st.lists(st.sampled_from(["a", "a b b", "c", "é", "é é é"]), max_size=60))
    def check(phrases):
        found = tagger(text_input=[text := " ".join(phrases)])
        assert found["word"].tolist() == [x.encode() for x in phrases if "é" not in x]
        assert all(
            text[a:b] == word.decode()
            for word, a, b in rows(found, "word", "start", "end")
        )

    check()


def test_a_request_past_the_limit_is_refused(tagger):
    with pytest.raises(InvalidRequest, match="over the limit of 1000000 characters"):
        tagger(text_input=["a " * 300_000] * 2)


@pytest.fixture
def reader(tmp_path, open_model):
    folder = save_reader(tmp_path / "qa")
    return Steps(open_model(folder / "model.onnx"), folder)


def test_the_answer_is_found_anywhere_in_a_long_context(reader):
    contexts = [f"{'日 ' * n}a  é b{' c' * 50}" for n in range(0, 90, 7)]
    found = reader(question=["a b"], context=contexts)
    assert rows(found, "answer", "start", "end") == [
        ("a  é b".encode(), 2 * n, 2 * n + 6) for n in range(0, 90, 7)
    ]


def test_the_parameters_of_an_answer(reader):
    (score,) = reader(question=["c"], context=["a c b"])["score"]
    assert score == pytest.approx((np.exp(9) / (np.exp(9) + np.exp(5) + 2)) ** 2)
    assert (
        reader({"max_answer_len": 2}, question=["c"], context=["a c b"])["score"] < 0.01
    )
    found = reader(
        {"handle_impossible_answer": True}, question=["c"], context=["c c", "a b"]
    )
    assert rows(found, "answer", "start", "end") == [(b"", 0, 0), (b"a b", 0, 3)]
    for question, context, words in [
        (["c"] * 2, ["a"] * 3, "2 questions and 3 contexts"),
        (["c " * 13], ["a"], "expected 1 to 12 tokens"),
        (["c"], [" "], "'context' is empty"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            reader(question=question, context=context)


@pytest.fixture
def judge(tmp_path, open_model):
    """A label's every a entails by 2, and its every b contradicts by 2."""
    folder = hub.save(tmp_path / "nli", hub.classifier(), config=NLI)
    return Steps(open_model(folder / "model.onnx"), folder)


def test_labels_are_ranked_by_entailment(judge):
    labels = ["b", "a a", "é"]
    found = judge(text_input=["c", "a"], candidate_labels=labels)
    assert found["label"].tolist() == [[b"a a", b"b", "é".encode()]] * 2
    assert np.allclose(found["score"], np.exp([4, 0, 0]) / (np.exp(4) + 2))
    options = {"multi_label": True, "hypothesis_template": "{x} {} a", "top_k": 2}
    found = judge(options, text_input=["c"], candidate_labels=labels[:2])
    assert np.allclose(found["score"], [[1 / (1 + np.exp(-6)), 0.5]])


def test_without_labels_it_is_still_a_classifier(judge):
    assert judge(text_input=["a"], text_pair=["b"])["label"][0, 0] == b"contradiction"


@pytest.mark.parametrize(
    ("parameters", "inputs", "words"),
    [
        ({"hypothesis_template": "a"}, {"candidate_labels": ["a"]}, "with one {}"),
        ({}, {"candidate_labels": ["a", " "]}, "element 1 .* not blank"),
        ({}, {"candidate_labels": ["a " * 9]}, "at most 8 tokens"),
        ({}, {"candidate_labels": []}, "0 labels"),
        ({}, {"candidate_labels": ["a"], "text_pair": ["b"]}, "either"),
        ({"multi_label": True}, {}, "need the input"),
        ({}, {"candidate_labels": ["a"], "text_input": ["c " * 30]}, "truncate"),
    ],
)
def test_a_zero_shot_request_that_is_unclear_is_refused(
    judge, parameters, inputs, words
):
    with pytest.raises(InvalidRequest, match=words):
        judge(parameters, **{"text_input": ["c"], **inputs})


async def test_bart_batches_only_texts_with_equally_many_end_tokens(
    load_here, tmp_path
):
    """As BART, it takes each row's last end token. That one holds the row's counts."""
    nodes = [
        node("Gather", "table input_ids", "hot"),
        node("CumSum", "hot axis", "counts"),
        node("Equal", "input_ids end", "is_end"),
        node("NonZero", "is_end", "places"),
        node("Transpose", "places", "pairs"),
        node("GatherND", "counts pairs", "ends"),
        node("Shape", "input_ids", "rows", end=1),
        node("Concat", "rows rest", "shape", axis=0),
        node("Reshape", "ends shape", "dealt"),
        node("Gather", "dealt last", "logits", axis=1),
    ]
    constants = {"axis": np.int64(1), "end": np.int64(3), "last": np.int64(-1)}
    table = hub.ONE_HOT[:, 4:7].copy()
    graph = model(
        nodes,
        TOKENS,
        [tensor("logits", shape=["n", 3])],
        table=table,
        rest=longs(-1, 3),
        **constants,
    )
    config = NLI | {"model_type": "bart", "problem_type": "regression"}
    folder = hub.save(
        tmp_path / "bart", graph, config=config, tokenizer_config={"eos_token": "[SEP]"}
    )
    served = await load_here(None, folder, instances=1)
    result = await served.result(
        {"text_input": texts("a c c", "b [SEP] [SEP]", "a a", "b b b")}
    )
    assert result.outputs["score"][:, 0].tolist() == [2, 1, 2, 3]
    assert result.outputs["label"][:, 0].tolist() == [
        b"neutral",
        b"contradiction",
        b"ENTAILMENT",
        b"contradiction",
    ]
    assert sorted(result.batch_rows) == [1, 3]


async def test_windows_of_several_callers_share_runs(load_here, tmp_path):
    served = await load_here(None, hub.save_tagger(tmp_path / "ner"), instances=1)
    asked = [served.result({"text_input": texts("é " * n + "a b")}) for n in range(40)]
    results = await asyncio.gather(*asked)
    assert [each.outputs["start"].tolist() for each in results] == [
        [2 * n] for n in range(40)
    ]
    assert sum(len(each.batch_rows) for each in results) < 40


def test_each_has_a_measure_for_answers_of_any_size(tagger):
    a, b, none = (tagger(text_input=[text]) for text in ("a é c", "a é é", "é"))
    compare = TASKS["token_classification"].measure.compare
    assert [
        compare(*pair).mean() for pair in ((a, a), (a, b), (a, none), (none, none))
    ] == [1, 2 / 3, 0, 1]


async def test_a_kind_that_we_lack_is_named_and_its_graph_is_served(
    load_here, tmp_path
):
    folder = hub.save_tagger(tmp_path / "m")
    hub.write(folder, config={"architectures": ["BertForMaskedLM"]})
    info = (await load_here(None, folder)).backend.info
    assert info.is_for_graph(["input_ids"])
    with pytest.raises(
        InvalidRequest,
        match="not filling in masked words: this runtime has no such task",
    ):
        info.is_for_graph(["text_input"])


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("pixel_values", "image to text"),
        ("input_values", "speech recognition other than Whisper's"),
    ],
)
async def test_an_encoder_that_we_cannot_feed_gets_no_export_command(
    load_here, tmp_path, source, kind
):
    folder = generators.save_encoder_decoder(tmp_path / "m")
    ends = (
        [tensor(source, shape=["n", "s", 16])],
        [tensor("last_hidden_state", shape=None)],
    )
    graphs.save(
        folder,
        model([node("Neg", source, "last_hidden_state")], *ends),
        "encoder_model.onnx",
    )
    with pytest.raises(LoadError, match=f"is for {kind}, a task that") as caught:
        await load_here(None, folder)
    assert "optimum-cli" not in str(caught.value)


def test_a_label_has_a_limit_even_if_it_is_one_token(judge):
    with pytest.raises(InvalidRequest, match="at most 1000 characters, got 100000"):
        judge(text_input=["a"] * 2000, candidate_labels=["x" * 100_000])
