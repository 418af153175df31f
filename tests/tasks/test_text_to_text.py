import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto
from tokenizers import Tokenizer, models, pre_tokenizers

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from tests.support import generators
from tests.support.graphs import longs, model, node, tensor

WORDS = ["[PAD]", "[UNK]", "a", "b", "c"]
TOKENS = [tensor(name, "INT64", ["n", "t"]) for name in ("input_ids", "attention_mask")]
ONE_HOT = model(
    [node("Gather", "table input_ids", "hidden")],
    TOKENS,
    [tensor("hidden", shape=["n", "t", 5])],
    table=np.eye(5, dtype=np.float32),
)


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(
        models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["[PAD]"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def texts(*items):
    return {"text_input": np.array(items, object)}


async def test_embeddings_hide_padding_and_are_cut_at_max_length(load, folder):
    embed = await load(
        ONE_HOT,
        folder,
        pipeline={
            "type": "text_embedding",
            "pooling": "mean",
            "max_length": 4,
            "truncate": True,
        },
    )
    vectors = (await embed(**texts(b"a", b"a b b a c c")))["embedding"]
    assert_allclose(
        vectors, [[0, 0, 1, 0, 0], [0, 0, 0.5**0.5, 0.5**0.5, 0]], atol=1e-6
    )
    with pytest.raises(InvalidRequest, match="UTF-8"):
        await embed(**texts(b"\xff"))


async def test_a_missing_tokenizer_is_named(load):
    with pytest.raises(LoadError, match=r"needs tokenizer\.json"):
        await load(ONE_HOT, pipeline={"type": "text_embedding"})


async def test_request_parameters_feed_a_generating_graph(load, folder):
    first_tokens = model(
        [
            node("Cast", "input_ids", "output_ids", to=TensorProto.INT32),
            node("Min", "sequence_length max_output_len", "output_length"),
        ],
        [
            tensor("input_ids", "UINT32", ["n", "t"]),
            tensor("sequence_length", "INT32", ["n", 1]),
            tensor("max_output_len", "INT32", ["n", 1]),
        ],
        [
            tensor("output_ids", "INT32", ["n", "t"]),
            tensor("output_length", "INT32", ["n", 1]),
        ],
    )
    echo = await load(
        first_tokens, folder, pipeline={"type": "text_to_text", "prefix": "c "}
    )
    result = await echo.result(
        texts(b"a b a", b"b"), max_tokens=3, top_k=1, temperature=0.7
    )
    assert result.outputs["text_output"].tolist() == [b"c a b", b"c b"]
    for unfed in ({"temperature": 0.7}, {"stop_words": "b"}):
        with pytest.raises(InvalidRequest, match="feeds no input"):
            await echo.result(texts(b"a"), **unfed)
    with pytest.raises(InvalidRequest, match="601 tokens, and the model takes 512"):
        await echo.result(texts(b"a " * 600))
    for bad in ("3", 0, 10**6):
        with pytest.raises(InvalidRequest, match="max_tokens"):
            await echo.result(texts(b"a"), max_tokens=bad)


async def test_a_decoder_only_loop_gets_no_padding_and_room_for_its_prompt(
    load_here, folder
):
    repeats_its_last_token = model(
        [
            node("Shape", "input_ids", "length", start=1),
            node("Sub", "max_length length", "missing"),
            node("Concat", "zeros missing", "pads", axis=0),
            node("Pad", "input_ids pads", "sequences", mode="edge"),
        ],
        [*TOKENS, tensor("max_length", "INT64", [1])],
        [tensor("sequences", "INT64", ["n", "all"])],
        zeros=longs(0, 0, 0),
    )
    repeat = await load_here(
        repeats_its_last_token, folder, pipeline={"type": "text_to_text"}
    )
    result = await repeat.result(texts(b"a", b"c a b", b"c"), max_tokens=2)
    assert result.outputs["text_output"].tolist() == [b"a a a", b"c a b b b", b"c c c"]


@pytest.mark.parametrize("graph", [ONE_HOT, generators.decoder_only()])
async def test_text_to_text_refuses_a_graph_that_does_not_decode(
    load_here, folder, graph
):
    with pytest.raises(LoadError, match=r"which is FP32\. .* use text_generation"):
        await load_here(graph, folder, verify=False, pipeline={"type": "text_to_text"})
