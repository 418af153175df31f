"""scikit-learn's models, called with MLServer's own NumPy and pandas codecs."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from mlserver.codecs import NumpyRequestCodec, PandasCodec
from mlserver.grpc.converters import ModelInferRequestConverter
from numpy.testing import assert_allclose
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from tests.support import graphs, v2
from tests.support.server import PROJECT, Server
from tests.support.strategies import with_one_value_changed

_random = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "town": _random.choice(["Oslo", "Köln", "Lima"], 60),
        "age": _random.integers(18, 80, 60),
        "income": np.where(
            _random.random(60) < 0.3, np.nan, _random.random(60).round(2)
        ),
    }
).astype({"town": object})
NUMBERS = PEOPLE[["age", "income"]]
BUYS = np.where((PEOPLE.town == "Oslo") | (PEOPLE.age > 60), "yes", "no")
SHOP = make_pipeline(
    make_column_transformer(
        (OneHotEncoder(), ["town"]), (SimpleImputer(), list(NUMBERS))
    ),
    LogisticRegression(max_iter=1000),
).fit(PEOPLE, BUYS)
# A missing income says more than any other value.
TREE = DecisionTreeRegressor(max_depth=3, random_state=0).fit(
    NUMBERS.to_numpy(), NUMBERS.income.fillna(-5) + NUMBERS.age / 100
)
PRICES = TREE.predict(NUMBERS.to_numpy())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("tabular")
    sample = PEOPLE[:1].astype({"age": "f4", "income": "f4"})
    graphs.save(root / "shop", to_onnx(SHOP, sample))
    tree = to_onnx(TREE, NUMBERS[:1].to_numpy("f4"))
    for name in ("tree", "ordered"):
        graphs.save(root / name, tree)
    graphs.save_settings(root / "ordered", {"columns": list(NUMBERS)})
    with Server(root) as server:
        yield server.wait()


def post(server, model, request):
    return server.post(f"/v2/models/{model}/infer", data=request.model_dump_json())


def frame_request(frame):
    return PandasCodec.encode_request(frame, use_bytes=False)


def prices(server, model, request):
    return v2.read(post(server, model, request))["variable"][:, 0]


def test_columns_of_text_and_numbers_feed_the_inputs_of_their_names(served):
    reply = post(served, "shop", frame_request(PEOPLE[["income", "town", "age"]]))
    outputs = v2.read(reply)
    assert outputs["output_label"].tolist() == [
        c.encode() for c in SHOP.predict(PEOPLE)
    ]
    assert_allclose(
        outputs["output_probability"], SHOP.predict_proba(PEOPLE), atol=1e-5
    )


def test_the_manual_s_example_gets_a_data_frame_back(served):
    page = (PROJECT / "docs/protocols.md").read_text()
    code = re.search(r"## DataFrames.*?```python\n(.*?)```", page, re.S)[1]
    names = {"frame": PEOPLE}
    exec(code.replace("http://127.0.0.1:8080", served.url), names)
    assert names["answers"]["output_label"].tolist() == SHOP.predict(PEOPLE).tolist()
    found = np.stack(names["answers"]["output_probability"])
    assert_allclose(found, SHOP.predict_proba(PEOPLE), atol=1e-5)


def test_a_tree_gets_its_missing_values_from_a_frame_or_an_array(served):
    array = NumpyRequestCodec.encode_request(NUMBERS.to_numpy())
    assert "null" in array.model_dump_json() and PRICES.min() < -4
    for model, request in (
        ("tree", array),
        ("tree", frame_request(NUMBERS.set_axis([*"01"], axis=1)[[*"10"]])),
        ("ordered", frame_request(NUMBERS[["income", "age"]])),
    ):
        assert_allclose(prices(served, model, request), PRICES, rtol=1e-5)


def test_a_frame_comes_over_grpc_too(served):
    known = NUMBERS.income.notna()
    request = ModelInferRequestConverter.from_types(
        frame_request(NUMBERS[known]), "ordered"
    )
    with served.channel() as channel:
        (output,) = v2.stub(channel).ModelInfer(request).outputs
    assert_allclose(output.contents.fp32_contents, PRICES[known], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "frame", "words"),
    [
        (
            "ordered",
            NUMBERS.rename(columns={"age": "Age"}),
            "['age']. Unknown: ['Age']",
        ),
        ("tree", NUMBERS, 'Add "columns": ["age", "income"] to'),
        ("ordered", NUMBERS.assign(age=PEOPLE.town), "column 'age': expected FP32"),
        ("tree", NUMBERS.assign(x=1).set_axis([*"012"], axis=1), "got [60, 3]"),
        ("ordered", NUMBERS.assign(age=1e300), "'age': expected values within the"),
        ("shop", NUMBERS, "expected inputs ['town', 'age', 'income']"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(served, model, frame, words):
    reply = post(served, model, frame_request(frame))
    assert reply.status_code == 400 and words in reply.json()["error"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "input-1"}, "input-1"),
        ({"datatype": "FP64"}, "FP64"),
        ({"data": [1, None]}, "null"),
    ],
)
def test_without_those_content_types_nothing_is_converted(served, change, words):
    entry = {"name": "X", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]} | change
    for parameters, status in (({}, 400), ({"content_type": "np"}, 200)):
        body = {"inputs": [entry | {"parameters": parameters}]}
        reply = served.post("/v2/models/tree/infer", json=body)
        assert reply.status_code == status and (reply.ok or words in reply.text)
    assert (
        served.post("/v2/models/tree/generate", json={"X": [1, None]}).status_code
        == 400
    )


@settings(max_examples=100)
@given(with_one_value_changed(json.loads(frame_request(NUMBERS[:3]).model_dump_json())))
def test_no_frame_is_the_server_s_fault(served, body):
    reply = served.post("/v2/models/ordered/infer", data=json.dumps(body))
    assert reply.status_code in (200, 400, 413), reply.text
