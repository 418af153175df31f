"""What the files beside a text model mean, on real sessions but without a server."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from tests.support import hub
from tests.support.graphs import model, node, tensor
from tests.support.hub import modules
from tests.support.strategies import json_values
from tests.support.tasks import Steps

BERT = {"architectures": ["BertModel"], "max_position_embeddings": 40}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
LABELS = {"id2label": {"2": "sea", "0": "ay", "1": "bee"}}
CLS, SEP, A, B, C, CAPITAL = hub.ONE_HOT[2:]


@pytest.fixture
def task(open_model, tmp_path):
    numbers = itertools.count()

    def make(onnx_model, pipeline=None, **files):
        folder = hub.save(tmp_path / str(next(numbers)), onnx_model, **files)
        return Steps(open_model(folder / "model.onnx"), folder, pipeline)

    return make


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True}, CLS),
        ({"pooling_mode_mean_tokens": True}, (CLS + 2 * A + SEP) / 4),
        ({"pooling_mode_max_tokens": True}, CLS + A + SEP),
        ({"pooling_mode": "lasttoken"}, SEP),
        ({"pooling_mode": "weightedmean"}, (CLS + 5 * A + 4 * SEP) / 10),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, (CLS + 2 * A + SEP) / 2),
        (
            {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True},
            [*CLS, *SEP],
        ),
    ],
)
def test_the_declared_pooling_is_used_and_hides_padding(task, pooling, expected):
    served = task(
        hub.encoder(), config=BERT, modules=modules("Pooling"), pooling=pooling
    )
    assert_allclose(served.embed("a a", "b b b b b")[0], expected, rtol=1e-6)


def test_normalising_follows_the_modules_and_settings_beat_the_files(task):
    files = {
        "modules": modules("Pooling", "Normalize"),
        "pooling": {"pooling_mode": "max"},
    }
    assert_allclose(
        task(hub.encoder(), **files).embed("a b")[0], (CLS + A + B + SEP) / 2
    )
    own = {"type": "text_embedding", "pooling": "mean", "normalize": False}
    assert_allclose(task(hub.encoder(), own, **files).embed("")[0], (CLS + SEP) / 2)


def test_the_graph_s_own_vector_is_used_and_may_hold_a_dense_module(task):
    files = {"modules": modules("Pooling", "Dense"), "pooling": {"pooling_mode": "cls"}}
    assert_allclose(task(hub.encoder(True), **files).embed("a a")[0], CLS + 2 * A + SEP)
    assert (
        "module Dense, which is not in the graph"
        in task(hub.encoder(), **files).detection.problem
    )
    with pytest.raises(LoadError, match="module Dense"):
        task(hub.encoder(), {"type": "text_embedding"}, **files)


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({"config": {}}, 5),
        ({"config": BERT}, 40),
        ({"config": BERT | {"model_type": "roberta", "pad_token_id": 1}}, 38),
        ({"config": BERT, "tokenizer_config": {"model_max_length": 1e30}}, 40),
        ({"config": BERT, "tokenizer_config": {"model_max_length": 30}}, 30),
        ({"config": BERT, "sentence_bert_config": {"max_seq_length": 9}}, 9),
    ],
)
def test_a_long_text_is_refused_or_cut_where_the_libraries_would(task, files, length):
    served, full = task(hub.encoder(True), **files), "a " * (length - 2)
    assert served.task.max_length == length
    wanted = [CLS + (length - 2) * A + SEP]
    assert_allclose(served.embed(full), wanted)
    assert_allclose(served.embed(full + "b", truncate=True), wanted)
    with pytest.raises(
        InvalidRequest, match=f"element 1 .* 5002 tokens, .* {length}. .*truncate: true"
    ):
        served.embed("a", "a " * 5000)


def test_the_pipeline_may_make_cutting_the_default(task):
    own = {"type": "text_classification", "max_length": 4, "truncate": True}
    served = task(hub.classifier(), own, config=CLASSIFIER | LABELS)
    assert served(text_input=["b b c c c"])["label"][0, 0] == b"bee"
    with pytest.raises(InvalidRequest, match="6 tokens"):
        served({"truncate": False}, text_input=["b b"], text_pair=["c"])


def test_only_the_start_of_an_endless_word_is_read(task):
    served = task(hub.encoder(True), config=BERT)
    with pytest.raises(InvalidRequest, match="1 tokens in its first 131072 characters"):
        served.embed("a" * 3_000_000, truncate=True)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"modules": modules()},
        {"pooling": {"pooling_mode_mean_tokens": False}},
    ],
)
def test_the_pooling_is_never_guessed(task, files):
    problem = task(hub.encoder(), config=BERT, **files).detection.problem
    assert "1_Pooling/config.json" in problem and '"pooling": "mean"' in problem


def test_an_embedder_gets_empty_caches(task):
    past = tensor("past_key_values.0.key", shape=["n", 2, "before", 4])
    onnx_model = hub.encoder()
    onnx_model.graph.input.append(past)
    onnx_model.graph.node.append(node("Neg", past.name, "present.0.key"))
    onnx_model.graph.output.append(tensor("present.0.key", shape=["n", 2, "before", 4]))
    files = {"modules": modules("Pooling"), "pooling": {"pooling_mode": "max"}}
    served = task(onnx_model, config={"architectures": ["Qwen3ForCausalLM"]}, **files)
    assert_allclose(served.embed("a", "b c"), [CLS + A + SEP, CLS + B + C + SEP])


def test_the_tokenizer_s_other_files_and_long_gaps(task):
    assert (
        task(hub.encoder(True), config=BERT).embed("A" + " " * 50_000 + "b")[0]
        @ (CAPITAL + B)
        == 2
    )
    given = {"do_lower_case": True, "truncation_side": "left", "model_max_length": 4}
    served = task(hub.encoder(True), config=BERT, tokenizer_config=given)
    assert_allclose(
        served.embed("b " * 5000 + "A c", truncate=True)[0], CLS + A + C + SEP
    )
    served = task(
        hub.encoder(True), config=BERT, sentence_bert_config={"do_lower_case": True}
    )
    assert_allclose(served.embed("A")[0], CLS + A + SEP)


def test_prompts_and_a_prefix(task):
    files = {
        "modules": modules("Pooling"),
        "pooling": {"pooling_mode": "max"},
        "config_sentence_transformers": {
            "prompts": {"query": "b ", "document": "c "},
            "default_prompt_name": "document",
        },
    }
    served = task(hub.encoder(), **files)
    assert_allclose(served.embed("a")[0], CLS + C + A + SEP)
    assert_allclose(served.embed("a", prompt_name="query")[0], CLS + B + A + SEP)
    with pytest.raises(InvalidRequest, match=r"one of .*'query'"):
        served.embed("a", prompt_name="other")
    own = {"type": "text_embedding", "prefix": "A "}
    assert_allclose(
        task(hub.encoder(), own, **files).embed("a")[0], CLS + CAPITAL + A + SEP
    )
    files["pooling"]["include_prompt"] = False
    assert_allclose(task(hub.encoder(True), **files).embed("a")[0], A + SEP)


def test_positions_are_counted_as_the_model_does(task):
    inputs = [*hub.TOKENS, tensor("position_ids", "INT64", ["n", "t"])]
    gather = node("Gather", "table position_ids", "last_hidden_state")
    output = tensor("last_hidden_state", shape=["n", "t", 8])
    graph = model([gather], inputs, [output], table=hub.ONE_HOT)
    own = {"type": "text_embedding", "pooling": "last_token"}
    assert task(graph, own).embed("a", "a a").argmax(axis=1).tolist() == [2, 3]
    roberta = {"model_type": "roberta", "pad_token_id": 1}
    assert task(graph, own, config=roberta).embed("a").argmax() == 4


def sigmoid(*values):
    return 1 / (1 + np.exp(-np.array(values)))


@pytest.mark.parametrize(
    ("problem", "scores"),
    [
        (None, np.exp([2, 1, 0]) / np.exp([2, 1, 0]).sum()),
        ("multi_label_classification", sigmoid(2, 1, 0)),
        ("regression", [2, 1, 0]),
    ],
)
def test_a_classifier_scores_texts_and_pairs(task, problem, scores):
    served = task(
        hub.classifier(), config=CLASSIFIER | LABELS | {"problem_type": problem}
    )
    assert served.detection.name == "text_classification"
    for reply in (
        served(text_input=["c b c"]),
        served(text_input=["b"], text_pair=["c"]),
    ):
        assert reply["label"].tolist() == [[b"sea", b"bee", b"ay"]]
        assert_allclose(reply["score"], [scores], rtol=1e-5)
    assert served({"top_k": 1}, text_input=["a", "b"])["label"].tolist() == [
        [b"ay"],
        [b"bee"],
    ]


def test_a_reranker_gives_what_sentence_transformers_would(task):
    request = {"query": ["b"], "documents": ["a", "c"]}
    assert_allclose(
        task(hub.classifier(1), config=CLASSIFIER)(**request)["score"], sigmoid(2, 0)
    )
    key = "sbert_ce_default_activation_function"
    plain = CLASSIFIER | {key: "torch.nn.modules.linear.Identity"}
    assert task(hub.classifier(1), config=plain)(**request)["score"].tolist() == [2, 0]
    unknown = task(hub.classifier(1), config=CLASSIFIER | {key: "torch.nn.Tanh"})
    assert "torch.nn.Tanh" in unknown.detection.problem
    named = task(hub.classifier(1), config=CLASSIFIER | {"id2label": {"0": "spam"}})
    assert named.detection.name == "text_classification"
    with pytest.raises(LoadError, match="holds scores, not vectors"):
        task(hub.classifier(1), {"type": "text_embedding"})


def test_one_label_of_a_regression_is_no_reranker(task):
    config = CLASSIFIER | {"problem_type": "regression"}
    served = task(hub.classifier(1), config=config)
    assert served(text_input=["a a a"])["score"].tolist() == [[3]]
    config["sentence_transformers"] = {"version": "5"}
    assert task(hub.classifier(1), config=config).detection.name == "rerank"


def test_logits_that_look_like_probabilities_get_a_softmax_too(task):
    served = task(hub.classifier(), {"type": "text_classification"})
    scores = served(text_input=["a", "a a"])["score"][:, 0]
    assert_allclose(scores, [np.e / (np.e + 2), np.e**2 / (np.e**2 + 2)], rtol=1e-6)


def test_a_long_document_gets_the_score_of_its_best_window(task):
    served = task(hub.classifier(1), config=CLASSIFIER | {"n_positions": 12})
    documents = ["c " * 90, "c " * 90 + "a a", "a " + "c " * 5000 + "a a"]
    request = {"query": ["b"], "documents": documents}
    assert_allclose(served(**request)["score"], sigmoid(0, 4, 2))
    for parameters, expected in [
        ({"max_tokens_per_doc": 5003}, sigmoid(0, 4, 4)),
        ({"max_tokens_per_doc": 91}, sigmoid(0, 2, 2)),
        ({"truncate": True}, sigmoid(0, 0, 2)),
    ]:
        assert_allclose(served(parameters, **request)["score"], expected)
    with pytest.raises(InvalidRequest, match="it has 94 tokens"):
        served({"truncate": False}, **request)
    with pytest.raises(InvalidRequest, match="To have it cut"):
        served(query=["b " * 9], documents=["a"])
    with pytest.raises(InvalidRequest, match="over 16384 windows"):
        served(query=["b"], documents=["c " * 4000] * 30)


def test_a_pipeline_without_a_pooling_is_not_given_one(task):
    with pytest.raises(LoadError, match="no file says how to pool"):
        task(hub.encoder(), {"type": "text_embedding"}, config=BERT)


def test_a_model_with_a_projection_is_not_pooled(task):
    pipeline = {"type": "text_embedding", "pooling": "mean"}
    config = {"architectures": ["CLIPTextModelWithProjection"]}
    with pytest.raises(LoadError, match="come from a projection"):
        task(hub.encoder(), pipeline, config=config)


def test_pairs_are_cut_as_the_library_cuts_them(task):
    library, served = hub.tokenizer(), task(hub.classifier(), config=CLASSIFIER)
    for limit, first, second in itertools.product((8, 9), range(9), range(9)):
        library.enable_truncation(limit)
        served.task.tokens.max_length, pair = limit, ["a " * first, "b " * second]
        ours, theirs = (
            served.task.tokens.assemble(served.task.tokens.tokenise(pair)),
            library.encode(*pair),
        )
        assert (ours.ids.tolist(), ours.types.tolist()) == (theirs.ids, theirs.type_ids)


KEYS = {
    "config": "architectures id2label max_position_embeddings pad_token_id",
    "tokenizer_config": "model_max_length truncation_side pad_token do_lower_case",
    "sentence_bert_config": "max_seq_length do_lower_case processing_kwargs",
    "config_sentence_transformers": "prompts default_prompt_name truncate_dim",
    "pooling": "pooling_mode include_prompt pooling_mode_cls_token",
    "modules": "type path",
}


def test_whatever_the_files_hold_a_found_task_works_or_says_why_not(
    open_model, tmp_path
):
    opened = open_model(hub.save(tmp_path, hub.encoder()) / "model.onnx")

    @given(st.sampled_from(sorted(KEYS)), st.data())
    def check(name, data):
        members = st.dictionaries(
            st.sampled_from(KEYS[name].split()), json_values, max_size=2
        )
        files = {key: {} for key in KEYS} | {"modules": modules("Pooling")}
        files[name] = data.draw(members | st.lists(members, max_size=2) | json_values)
        served = Steps(opened, hub.write(tmp_path, **files), None)
        assert served.detection.problem or np.isfinite(served.embed("a b")).all()

    check()
