"""Folders without settings on a real server, and OpenAI's and Cohere's own clients."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

from tests.support import graphs, hub, v2, whisper
from tests.support.graphs import model, node, tensor
from tests.support.hub import modules, texts
from tests.support.server import Server, eventually
from tests.support.strategies import json_values

CLS, SEP, A, B, C, _ = hub.ONE_HOT[2:]
CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, roomy = tmp_path_factory.mktemp("hub"), {"max_position_embeddings": 300}
    pooling = {
        "modules": modules("Pooling", "Normalize"),
        "pooling": {"pooling_mode": "max"},
    }
    hub.save(
        root / "snapshot", hub.encoder(), "onnx/model.onnx", config=roomy, **pooling
    )
    prompts = {"prompts": {"query": "c ", "passage": ""}}
    hub.write(root / "snapshot", config_sentence_transformers=prompts)
    hub.save(root / "export/1", hub.encoder(own_vector=True), config=roomy)
    graphs.save_settings(
        root / "export", {"isolation": "process", "aliases": ["org/small", "twice"]}
    )
    hub.save(root / "unmasked", hub.encoder(own_vector=True, masks=False), config=roomy)
    hub.save(root / "alone", hub.encoder(own_vector=True), config=roomy)
    graphs.save_settings(
        root / "alone", {"aliases": ["twice", "export"]}, max_batch_size=1
    )
    hub.save(
        root / "dense", hub.encoder(), modules=modules("Pooling", "Dense"), pooling={}
    )
    whisper.save(root / "whisper")
    hub.save_tagger(root / "tagger")
    hub.save(root / "ranker", hub.classifier(1), config=CLASSIFIER | roomy)
    mean = [
        node("GlobalAveragePool", "pixel_values", "m"),
        node("Flatten", "m", "logits"),
    ]
    ends = (
        [tensor("pixel_values", shape=["n", 3, "h", "w"])],
        [tensor("logits", shape=["n", 3])],
    )
    graphs.save(root / "image", model(mean, *ends))
    hub.write(
        root / "image",
        config={
            "architectures": ["ViTForImageClassification"],
            "id2label": dict(enumerate("rgb")),
        },
        preprocessor_config={"image_processor_type": "ViTImageProcessor", "size": 4},
    )
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root) as server:
        yield server.wait()


@pytest.fixture
def http():
    with httpx.Client(trust_env=False) as client:
        yield client


@pytest.fixture
def client(server, http):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="-", max_retries=0, http_client=http
    )


def vectors(client, given, model="export", **options):
    data = client.embeddings.create(model=model, input=given, **options).data
    assert [entry.index for entry in data] == list(range(len(data)))
    return np.array([entry.embedding for entry in data])


def test_embeddings_in_every_form(server, client):
    expected = [CLS + A + B + SEP, CLS + SEP]
    for sent in (["a b", ""], [[2, 4, 5, 3], [2, 3]]):
        assert_allclose(vectors(client, sent), expected)
    assert_allclose(
        vectors(client, "a b", "export:1", encoding_format="float"), expected[:1]
    )
    assert_allclose(vectors(client, [2, 4, 5, 3]), expected[:1])
    assert_allclose(vectors(client, "a b", "org/small:1"), expected[:1])
    assert client.models.retrieve("org/small").id == "org/small"
    assert_allclose(vectors(client, "a b", "snapshot"), [expected[0] / 2])
    assert_allclose(vectors(client, "a b", "snapshot", dimensions=3), [[0, 0, 1]])
    elsewhere = client.with_options(base_url=f"{server.url}/openai/v1")
    reply = elsewhere.embeddings.create(model="export", input=["a b", ""])
    assert (reply.model, reply.usage.prompt_tokens) == ("export", 6)
    assert {"export", "ranker"} < {entry.id for entry in elsewhere.models.list()}
    assert client.models.retrieve("ranker").id == "ranker"
    assert server.metric("rest_server_requests_total", path="/v1/embeddings") >= 7


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"model": "nobody"}, 404, "'export', .*'org/small'"),
        ({"model": "twice"}, 400, "alias of each of"),
        ({"model": "export:2"}, 404, "'export:2' is not served"),
        ({"model": "ranker"}, 400, "serves rerank, not text_embedding"),
        ({"model": "dense"}, 400, "module Dense"),
        ({"input": []}, 400, "expected a text"),
        ({"input": [[99999]]}, 400, "check_embedding_ctx_length"),
        ({"input": [[4, 5]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [[2, 4, 5]]}, 400, "check_embedding_ctx_length=False"),
        ({"dimensions": 9}, 400, "at most 8"),
        ({"extra_body": {"input_type": "query"}}, 400, "does not support .*input_type"),
        ({"input": "a " * 299}, 400, "301 tokens, .* 300"),
    ],
)
def test_errors_have_openai_s_shape(client, request_, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        client.embeddings.create(**{"model": "export", "input": "a"} | request_)
    assert (raised.value.status_code, raised.value.type) == (
        status,
        "invalid_request_error",
    )


def test_any_body_is_answered_or_refused(server):
    keys = "input dimensions encoding_format truncate prompt_name query documents top_n"

    @given(st.booleans(), st.sampled_from(keys.split()), json_values)
    def check(is_rerank, key, value):
        body = (
            {"query": "a", "documents": ["a"]}
            if is_rerank
            else {"model": "snapshot", "input": "a"}
        )
        path = "/v1/rerank" if is_rerank else "/v1/embeddings"
        reply = server.post(path, data=json.dumps(body | {key: value}))
        assert reply.ok or (
            reply.status_code == 400 and reply.json()["error"]["message"]
        )

    check()


def test_rerank_with_both_of_cohere_s_clients(server, http):
    options = {"api_key": "-", "base_url": server.url, "httpx_client": http}
    # All but the first two are 1.0 in FP32.
    documents = ["c", "a", "a " * 9, "a " * 10]
    reply = cohere.ClientV2(**options).rerank(
        model="ranker", query="b", documents=documents, max_tokens_per_doc=99
    )
    assert [result.index for result in reply.results] == [3, 2, 1, 0]
    assert [result.relevance_score for result in reply.results[2:]] == pytest.approx(
        [0.8808, 0.5], 1e-4
    )
    reply = cohere.Client(**options).rerank(
        query="b", documents=[{"text": "c"}, "a"], top_n=1, return_documents=True
    )
    assert [result.document.text for result in reply.results] == ["a"]


def test_the_only_model_of_a_task_does_not_answer_to_other_names(server):
    body = {"model": "rankr", "query": "a", "documents": ["a"]}
    reply = server.post("/v1/rerank", json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (
        404,
        "model_not_found",
    )


def test_a_key_that_nothing_reads_is_refused(server):
    ones = {t.name: 1 for t in hub.TOKENS}
    for body in ({"text_input": "a", "trunctae": True}, ones | {"trunctae": True}):
        reply = server.post("/v2/models/export/generate", json=body)
        assert (reply.status_code, "'trunctae'" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "start"),
    [
        ("/v1/embeddings", '{"model": "export", "input": "a", "dimensions": '),
        ("/v2/models/export/generate", '{"text_input": '),
        ("/v2/models/export/infer", '{"inputs": [], "id": 1, "outputs": '),
        ("/v2/repository/index", '{"ready": '),
    ],
)
def test_json_that_is_too_deep_or_too_wide_is_refused(server, path, start):
    wide = json.dumps(dict.fromkeys(range(20_000), 0))
    many = json.dumps([{"k": 0}] * 300_000)
    for value, words in [
        ("[" * 1010 + "]" * 1010, "64 levels"),
        (wide, "20000 keys"),
        (many, "keys in all"),
    ]:
        reply = server.post(path, data=start + value + "}")
        assert (reply.status_code, words in reply.text) == (400, True)


def test_by_default_nobody_can_unload_a_model(server):
    for action in ("unload", "load"):
        reply = server.post(f"/v2/repository/models/export/{action}")
        assert reply.status_code == 403
        assert "MLSERVER_OPENVINO_MODEL_CONTROL=true" in reply.text


def test_the_graph_is_served_as_if_no_task_had_been_found(server):
    metadata = server.get("/v2/models/export").json()
    assert [tensor["name"] for tensor in metadata["inputs"]] == [
        t.name for t in hub.TOKENS
    ]
    facts = metadata["parameters"]
    assert (facts["task"], facts["max_length"]) == ("text_embedding", 300)
    assert "serves text_embedding, as its files say. Texts may have 300" in server.log
    ones = {t.name: np.ones((1, 1), np.int64) for t in hub.TOKENS}
    for name in ("export", "dense"):
        assert "last_hidden_state" in v2.read(
            server.post(f"/v2/models/{name}/infer", json=v2.plain(**ones))
        )
        assert (
            "last_hidden_state"
            in server.post(
                f"/v2/models/{name}/generate", json=dict.fromkeys(ones, 1)
            ).json()
        )
    assert (
        "module Dense"
        in server.post("/v2/models/dense/generate", json={"text_input": "a"}).text
    )
    assert (
        "module Dense"
        in server.get("/v2/models/dense").json()["parameters"]["task_error"]
    )
    misspelt = server.post("/v2/models/export/generate", json={"text": "a"})
    assert "expected inputs ['text_input'], or those of its graph" in misspelt.text
    with server.channel() as channel:
        response = v2.stub(channel).ModelInfer(
            v2.grpc_request("export", text_input=texts("c"))
        )
    assert_allclose(v2.grpc_read(response)["embedding"], [CLS + C + SEP])


def test_a_picture_is_prepared_as_its_processor_says(server):
    Image.new("RGB", (30, 20), (0, 255, 51)).save(file := io.BytesIO(), "PNG")
    reply = server.post("/v2/models/image/generate", data=file.getvalue()).json()
    assert reply["label"] == ["g", "b", "r"]
    assert_allclose(
        reply["score"], np.exp([1, -0.6, -1]) / np.exp([1, -0.6, -1]).sum(), rtol=1e-5
    )


@pytest.mark.parametrize("name", ["export", "unmasked", "alone"])
def test_a_text_s_result_does_not_depend_on_its_neighbours(server, client, name):
    def embed(seed):
        counts = np.random.default_rng(seed).integers(0, 40, [1, 200][seed % 2])
        found = vectors(client, ["a " * count for count in counts], name)
        assert_allclose(found, [CLS + count * A + SEP for count in counts])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(embed, range(16)))
    rows, runs = (
        server.metric(f"openvino_batch_rows_{x}", model=name) for x in ("sum", "count")
    )
    assert rows == runs if name == "alone" else rows > 2 * runs
    assert (f"model '{name}' runs only texts of equal length" in server.log) == (
        name == "unmasked"
    )


def test_a_change_to_the_pooling_rolls_out(client, root):
    hub.write(root / "snapshot", pooling={"pooling_mode": "cls"})
    eventually(lambda: np.allclose(vectors(client, "a", "snapshot"), CLS))


def test_cohere_s_clients_embed_with_the_model_s_own_prompts(server):
    usual = {"model": "snapshot", "input": ["c a", "a"]}
    data = server.post("/v1/embeddings", json=usual).json()["data"]
    query, document = (entry["embedding"] for entry in data)
    with httpx.Client(trust_env=False) as http:
        options = {"api_key": "none", "base_url": server.url, "httpx_client": http}
        asking = {"model": "snapshot", "texts": ["a"]}
        first = cohere.Client(**options).embed(input_type="search_query", **asking)
        types = {
            "embedding_types": ["float", "ubinary"],
            "input_type": "search_document",
        }
        second = cohere.ClientV2(**options).embed(**types, **asking)
    assert first.embeddings == [query] and second.embeddings.float_ == [document]
    assert second.embeddings.ubinary == [list(np.packbits(np.array(document) > 0))]
    long = {"model": "snapshot", "texts": ["a " * 400]}
    assert server.post("/v2/embed", json=long | {"truncate": "END"}).ok
    for change in ({}, {"truncate": "START"}, {"embedding_types": ["int8"]}):
        assert server.post("/v2/embed", json=long | change).status_code == 400


def test_an_embedder_tokenises_and_counts_past_its_length(server):
    body = {"model": "export", "prompt": "a " * 400, "return_token_strs": True}
    found = server.post("/tokenize", json=body).json()
    assert (found["count"], found["max_model_len"]) == (402, 300)
    assert found["token_strs"][:2] == ["[CLS]", "a"]
    for tokens, status in ((found["tokens"][1:2], 200), ([-1], 400), ([10**12], 400)):
        reply = server.post("/detokenize", json={"model": "export", "tokens": tokens})
        assert reply.status_code == status and reply.json().get("prompt", "a") == "a"
    assert server.post("/tokenize", json=body | {"model": "image"}).status_code == 400


# The client warns of its own method for translations.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_openai_client_transcribes_in_every_format(server, client):
    low, high = (whisper.syllables(hertz) for hertz in (whisper.LOW, whisper.HIGH))
    file = whisper.encoded(np.concatenate([high, np.zeros(4000), low]), "flac", "flac")

    def hear(**options):
        return client.audio.transcriptions.create(model="whisper", file=file, **options)

    assert hear(temperature=0, language="de", prompt="é").text == "bé aé"
    assert hear(response_format="text") == "bé aé\n"
    assert hear(response_format="srt").startswith(
        "1\n00:00:00,000 --> 00:00:01,000\nbé\n\n2\n"
    )
    assert hear(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    whole = hear(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (whole.language, whole.duration) == ("german", 3.25)
    first, second = whole.segments
    assert (first.text, first.tokens, second.id) == (" bé", [*" bé".encode()], 1)
    assert 1.5 <= second.start <= 1.75 and second.avg_logprob > -0.1
    translated = client.audio.translations.create(
        model="whisper", file=file, response_format="verbose_json"
    )
    assert (translated.task, translated.language) == ("translate", "english")
    for options, words in [
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"include": ["logprobs"]}, "does not support .'include"),
        ({"stream": True, "response_format": "srt"}, "a stream needs"),
        ({"temperature": 7}, "temperature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            hear(**options)
    assert "multipart" in server.post("/v1/audio/transcriptions", json={}).text


def test_generate_takes_a_sound_file_and_gives_entities(server):
    sound = whisper.encoded(whisper.syllables(whisper.LOW))
    assert (
        server.post("/v2/models/whisper/generate", data=sound).json()["text_output"]
        == "aé"
    )
    reply = server.post("/v2/models/tagger/generate", data=sound)
    assert "the body is an audio file, but the model takes ['text_input']" in reply.text
    for text, words in [("é", []), ("c", ["c"]), ("é a b é c", ["a b", "c"])]:
        reply = server.post("/v2/models/tagger/generate", json={"text_input": text})
        assert reply.json()["word"] == words


def test_generate_gives_a_list_for_a_list_of_any_length(server):
    def score(documents):
        body = {"query": "b", "documents": documents}
        return server.post("/v2/models/ranker/generate", json=body).json()["score"]

    assert score(["c"]) == [0.5] and score(["c", "c"]) == [0.5, 0.5]
    assert score("c") == 0.5


def test_a_document_comes_back_with_all_of_its_fields(server):
    documents = [{"text": "c", "id": 7, "tags": ["é"], "none": None}, "a"]
    body = {"query": "b", "documents": documents, "return_documents": True}
    results = server.post("/v1/rerank", json=body).json()["results"]
    assert [each["document"] for each in results] == [{"text": "a"}, documents[0]]


def test_each_reply_fits_its_clients_type(server):
    types = openai.types
    audio = {"file": whisper.encoded(whisper.syllables(whisper.LOW))}
    verbose = {"files": audio, "data": {"response_format": "verbose_json"}}
    ranked = {"json": {"query": "b", "documents": ["a"], "return_documents": True}}
    embedded = {"json": {"model": "export", "texts": ["a"]}}
    for path, request, kind in [
        (
            "/v1/embeddings",
            {"json": {"model": "export", "input": "a"}},
            types.CreateEmbeddingResponse,
        ),
        ("/v1/audio/transcriptions", {"files": audio}, types.audio.Transcription),
        ("/v1/audio/transcriptions", verbose, types.audio.TranscriptionVerbose),
        ("/v1/audio/translations", verbose, types.audio.TranslationVerbose),
        ("/v1/rerank", ranked, cohere.RerankResponse),
        ("/v2/rerank", ranked, cohere.V2RerankResponse),
        ("/v1/embed", embedded, cohere.EmbedFloatsResponse),
        ("/v2/embed", embedded, cohere.EmbedByTypeResponse),
    ]:
        kind.model_validate(server.post(path, **request).json(), strict=True)
    types.Model.model_validate(server.get("/v1/models/export").json(), strict=True)
