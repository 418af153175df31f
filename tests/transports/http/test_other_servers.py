"""The routes of text-embeddings-inference and vLLM, `InferenceClient`, and /docs."""

import json
import re

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from hypothesis import given, settings
from numpy.testing import assert_allclose

from tests.support import generators, graphs, hub, task_models, tools, voices, whisper
from tests.support.server import Server
from tests.support.strategies import with_one_value_changed

pytestmark = pytest.mark.xdist_group("other_servers")
CLS, SEP, A, B, C, _ = hub.ONE_HOT[2:]
PICTURE = task_models.red_picture()
SOUND = whisper.encoded(whisper.syllables(whisper.LOW))


def sigmoid(value):
    return 1 / (1 + np.exp(-value))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("other_servers")
    roomy = {"max_position_embeddings": 64}
    pooling = {"modules": hub.modules("Pooling"), "pooling": {"pooling_mode": "max"}}
    hub.save(root / "embedder/1", hub.encoder(), config=roomy, **pooling)
    graphs.save_settings(root / "embedder", {"aliases": ["org/embedder"]})
    scorer = roomy | {"architectures": ["BertForSequenceClassification"]}
    hub.save(root / "ranker", hub.classifier(1), config=scorer)
    labels = {"id2label": dict(enumerate(["entailment", "contradiction", "neutral"]))}
    hub.save(root / "judge", hub.classifier(), config=scorer | labels)
    hub.save_tagger(root / "tagger")
    task_models.save_reader(root / "reader")
    colours = {
        "architectures": ["ViTForImageClassification"],
        "id2label": dict(enumerate("rgb")),
    }
    task_models.save_image_model(root / "colours", "logits", **colours)
    task_models.save_image_model(root / "eye", "pooler_output")
    size = {"height": 8, "width": 8}
    task_models.save_detector(root / "detector", "detr", ["red", "green"], size)
    whisper.save(root / "whisper")
    voices.save(root / "voice")
    tools.save(root / "chat")
    generators.save_encoder_decoder(root / "t5")
    with Server(root) as server:
        yield server.wait()


@pytest.fixture
def client_of(served):
    return lambda name: InferenceClient(f"{served.url}/models/{name}", token="unused")


def post(served, path, **body):
    reply = served.post(path, json=body)
    assert reply.ok, reply.text
    return reply.json()


def test_embed_goes_to_the_only_embedder(served):
    assert_allclose(post(served, "/embed", inputs="a b"), [(CLS + A + B + SEP) / 2])
    vectors = post(
        served,
        "/embed",
        inputs=["a", "c"],
        normalize=False,
        truncation_direction="Right",
    )
    assert_allclose(vectors, [CLS + A + SEP, CLS + C + SEP])
    refused = served.post("/embed", json={"inputs": "a " * 99})
    assert refused.json()["error_type"] == "validation" and "101 tokens" in refused.text
    assert post(served, "/embed", inputs="a " * 99, truncate=True)


def test_vllm_s_keys_cut_and_frame_a_text(served):
    def vector(**keys):
        reply = post(served, "/v1/embeddings", input="a b c", **keys)
        return reply["data"][0]["embedding"]

    assert_allclose(vector(truncate_prompt_tokens=3), CLS + A + SEP)
    assert_allclose(vector(truncate_prompt_tokens=-1), CLS + A + B + C + SEP)
    assert_allclose(vector(add_special_tokens=False), A + B + C)
    assert_allclose(vector(add_special_tokens=False, truncate_prompt_tokens=2), A + B)
    for keys in ({"truncate_prompt_tokens": 2}, {"add_special_tokens": False}):
        assert (
            served.post("/v1/embeddings", json={"input": "", **keys}).status_code == 400
        )


def test_rerank_answers_in_the_shape_of_its_request(served):
    asking = {
        "query": "b",
        "texts": ["c", "a"],
        "raw_scores": True,
        "return_text": True,
    }
    assert post(served, "/rerank", **asking) == [
        {"index": 1, "score": 2, "text": "a"},
        {"index": 0, "score": 0, "text": "c"},
    ]
    (best,) = post(served, "/rerank", query="b", documents=["c", "a"], top_n=1)[
        "results"
    ]
    assert best["document"] == {"text": "a"}
    assert best["relevance_score"] == pytest.approx(sigmoid(2))


def test_score_takes_one_query_or_one_for_each_text(served):
    for first, logits in (("a", [1, 3]), (["a", "b"], [1, 2])):
        data = post(served, "/v1/score", text_1=first, text_2=["c", "a"])["data"]
        assert_allclose([entry["score"] for entry in data], sigmoid(np.array(logits)))
    uneven = {"queries": ["a", "b"], "documents": ["a"] * 3}
    assert "one for each of the 3" in served.post("/score", json=uneven).text


def test_predict_tells_a_pair_from_a_batch(served):
    pair = post(served, "/predict", inputs=["a", "b"], raw_scores=True)
    assert pair[:2] == [
        {"label": "contradiction", "score": 2},
        {"label": "entailment", "score": 1},
    ]
    batch = post(served, "/predict", inputs=[["a"], ["c"]])
    assert [labels[0]["label"] for labels in batch] == ["entailment", "neutral"]
    assert batch[0] == post(served, "/predict", inputs="a")
    assert sum(entry["score"] for entry in batch[0]) == pytest.approx(1)


def test_each_model_is_listed_once_with_its_task_and_length(served):
    entries = {entry["id"]: entry for entry in served.get("/v1/models").json()["data"]}
    assert "org/embedder" not in entries
    assert [entries["embedder"][k] for k in ("task", "max_model_len", "aliases")] == [
        "text_embedding",
        64,
        ["org/embedder"],
    ]
    info = served.get("/info?model=ranker").json()
    assert (list(info["model_type"]), info["max_input_length"]) == (["reranker"], 64)
    assert "among" in served.get("/info").json()["error"]


def test_the_inference_client_on_texts(client_of):
    embedder = client_of("org/embedder")
    assert_allclose(embedder.feature_extraction("a"), CLS + A + SEP)
    assert_allclose(embedder.sentence_similarity("a", ["a", "b"]), [1, 2 / 3], 1e-6)
    assert_allclose(client_of("ranker").sentence_similarity("b", ["a"]), [sigmoid(2)])
    (best,) = client_of("judge").text_classification(
        "b", top_k=1, function_to_apply="none"
    )
    assert (best.label, best.score) == ("contradiction", 1)
    labels = client_of("judge").zero_shot_classification("c", ["b", "a"])
    assert [entry.label for entry in labels] == ["a", "b"]
    entities = client_of("tagger").token_classification("a b c")
    assert [(e.entity_group, e.word, e.start, e.end) for e in entities] == [
        ("PER", "a b", 0, 3),
        ("LOC", "c", 4, 5),
    ]
    answer = client_of("reader").question_answering("c", "c a b", top_k=1)
    assert (answer.answer, answer.start, answer.end) == ("a b", 2, 5)
    with pytest.raises(BadRequestError, match=r"does not support .*doc_stride"):
        client_of("reader").question_answering("c", "a b", doc_stride=3)


def test_the_inference_client_on_files(client_of):
    assert [e.label for e in client_of("colours").image_classification(PICTURE)] == [
        *"rgb"
    ]
    assert len(client_of("colours").image_classification(PICTURE, top_k=1)) == 1
    (found,) = client_of("detector").object_detection(PICTURE, threshold=0.9)
    assert (found.label, dict(found.box)) == (
        "red",
        {"xmin": 10, "ymin": 0, "xmax": 30, "ymax": 10},
    )
    heard = client_of("whisper").automatic_speech_recognition(
        SOUND, extra_body={"return_timestamps": True}
    )
    assert heard.text == "aé" and [chunk.text for chunk in heard.chunks] == [" aé"]
    assert client_of("whisper").automatic_speech_recognition(SOUND).text == "aé"


def test_an_image_s_bytes_get_its_vector(served):
    assert_allclose(served.post("/models/eye", data=PICTURE).json(), [1, -1, -1], 1e-5)
    assert "takes text" in served.post("/models/embedder", data=PICTURE).text


def test_the_inference_client_generates(client_of):
    chat = client_of("chat")
    text = generators.expected("a", 5)
    assert (
        chat.text_generation("a", max_new_tokens=5, return_full_text=True) == f"a{text}"
    )
    assert "".join(chat.text_generation("a", max_new_tokens=5, stream=True)) == text
    details = chat.text_generation("a", stop=[text[:2]], details=True)
    assert (details.generated_text, details.details.finish_reason) == (
        text[:2],
        "stop_sequence",
    )
    assert [token.text for token in details.details.tokens] == [*text[:2]]
    digits = chat.text_generation("a", grammar={"type": "regex", "value": "[0-9]{2}"})
    assert re.fullmatch(r"\d\d", digits)
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": tools.COUNT},
    }
    reply = chat.chat_completion(
        [{"role": "user", "content": "a"}], response_format=schema
    )
    assert 3 <= json.loads(reply.choices[0].message.content)["n"] <= 99
    short = {"generate_parameters": {"max_new_tokens": 4}}
    wanted = generators.expected("a", 4, has_encoder=True)
    assert client_of("t5").summarization("a", **short).summary_text == wanted
    assert client_of("t5").translation("a", **short).translation_text == wanted


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embed", {"inputs": ["a"], "dimensions": 2, "truncate_prompt_tokens": 3}),
        ("/rerank", {"query": "a", "texts": ["b"], "return_text": True}),
        ("/predict", {"inputs": [["a", "b"]], "raw_scores": True}),
        ("/score", {"text_1": ["a"], "text_2": ["b"]}),
        ("/models/judge", {"inputs": ["a"], "parameters": {"candidate_labels": ["a"]}}),
        ("/models/reader", {"inputs": {"question": "a", "context": "b"}}),
        ("/models/embedder", {"inputs": {"source_sentence": "a", "sentences": ["b"]}}),
        (
            "/models/chat",
            {
                "inputs": "a",
                "stream": True,
                "parameters": {
                    "max_new_tokens": 2,
                    "grammar": {"type": "regex", "value": "a"},
                },
            },
        ),
    ],
)
def test_no_body_is_a_fault_of_ours(served, path, body):
    assert served.post(path, json=body).ok

    @settings(max_examples=50)
    @given(with_one_value_changed(body))
    def check(changed):
        reply = served.post(path, data=json.dumps(changed))
        assert reply.status_code in (200, 400, 404), reply.text

    check()


def test_the_root_leads_to_a_page_whose_files_are_all_ours(served):
    page = served.get("/")
    assert page.url == f"{served.url}/docs"
    assert page.headers["content-security-policy"].startswith("default-src 'self'")
    files = re.findall(r'(?:src|href)="(?!data:)(.*?)"', page.text)
    assert len(files) == 3 and all(served.get(f"/{file}").ok for file in files)


def test_every_example_of_the_document_works(served):
    tried = 0
    for path, methods in served.get("/openapi.json").json()["paths"].items():
        # These change what is served, or need a server with one model.
        if path.endswith("load") or path == "/infer:raw":
            continue
        for method, operation in methods.items():
            values = {
                p["name"]: p.get("example") for p in operation.get("parameters", [])
            }
            content = operation.get("requestBody", {}).get("content", {})
            options = {"params": {"model": values.get("model")}}
            if form := content.get("multipart/form-data"):
                options |= {"data": form["example"], "files": {"file": SOUND}}
            elif content:
                options["json"] = content["application/json"]["example"]
            url = served.url + path.format(**values)
            reply = served.http.request(method, url, **options)
            assert reply.ok, (path, reply.text)
            tried += 1
    assert tried > 50
