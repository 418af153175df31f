"""Valid models in unusual forms, and the check of our graph against the user's file."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import AttributeProto, helper, numpy_helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.core.messages import OPENVINO
from mlserver_onnx_openvino.graph import normalise
from mlserver_onnx_openvino.verification import preparation
from tests.support import graphs
from tests.support.graphs import chain, floats, graph, model, node, tensor


def function(name, nodes, inputs="a", opset=18, **defaults):
    """A default of None declares an attribute without one."""
    return helper.make_function(
        "own",
        name,
        inputs.split(),
        ["b"],
        nodes,
        [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)],
        [key for key, value in defaults.items() if value is None],
        [helper.make_attribute(k, v) for k, v in defaults.items() if v is not None],
    )


def referring(user, name, target):
    user.attribute.add(name=name, ref_attr_name=target, type=AttributeProto.FLOAT)
    return user


def with_functions(onnx_model, *functions):
    onnx_model.opset_import.add(domain="own", version=1)
    onnx_model.functions.extend(functions)
    return onnx_model


ACT = function(
    "Act", [referring(node("LeakyRelu", "a", "b"), "alpha", "slope")], slope=0.5
)
OUTER = function(
    "Outer", [referring(node("Act", "a", "b", domain="own"), "slope", "s")], s=None
)


def activating(name, **attributes):
    call = node(name, "x", "y", domain="own", **attributes)
    return with_functions(chain([call], ["n"]), ACT, OUTER)


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("Act", {}, -5),
        ("Act", {"slope": 0.25}, -2.5),
        ("Outer", {}, -5),
        ("Outer", {"s": 2.0}, -20),
    ],
)
def test_a_function_s_attributes_have_their_defaults(
    open_model, name, attributes, expected
):
    served = open_model(activating(name, **attributes))
    assert_array_equal(served(x=floats(-10, 2))["y"], [expected, 2])
    assert served.placement.provider == OPENVINO


@pytest.mark.parametrize("use_openvino", [True, False])
def test_the_guards_see_into_a_function_of_another_opset(open_model, use_openvino):
    onnx_model = model(
        [node("Share", "x d", "y", domain="own")],
        [tensor("x", "INT32"), tensor("d", "INT32")],
        [tensor("y", "INT32")],
    )
    share = function("Share", [node("Div", "a c", "b")], "a c", opset=17)
    served = open_model(with_functions(onnx_model, share), use_openvino=use_openvino)
    six = np.array([6], np.int32)
    assert served(x=six, d=six // 3)["y"] == 3
    with pytest.raises(InvalidRequest, match="integer division by zero"):
        served(x=six, d=six * 0)


def test_a_function_that_calls_itself_is_a_load_error(open_model):
    endless = function("F", [node("F", "a", "b", domain="own")])
    with pytest.raises(LoadError, match=r"Cyclic dependency .* own::F"):
        open_model(with_functions(chain([node("F", "x", "y", domain="own")]), endless))


def test_a_rewrite_that_changes_the_answer_is_a_load_error(open_model, monkeypatch):
    def lose_the_defaults(onnx_model):
        for own in onnx_model.functions:
            own.ClearField("attribute_proto")
        normalise.normalise(onnx_model)

    monkeypatch.setattr(preparation, "normalise", lose_the_defaults)
    with pytest.raises(LoadError, match=r"does not compute what the file does.*'y'"):
        open_model(activating("Act"))


def test_a_file_that_answers_no_probe_is_reported_as_not_compared(
    open_model, monkeypatch
):
    def lose_the_reshape(onnx_model):
        onnx_model.graph.node[-1].CopyFrom(node("Neg", "x", "y"))
        normalise.normalise(onnx_model)

    nodes = [node("Constant", "", "s", value_ints=[977]), node("Reshape", "x s", "y")]
    assert not open_model(chain([node("Neg", "x", "y")])).plan.warnings
    monkeypatch.setattr(preparation, "normalise", lose_the_reshape)
    (warning,) = open_model(chain(nodes)).plan.warnings
    assert "could not be compared with the file" in warning


def test_nodes_out_of_order_and_an_echoed_input_run_on_openvino(open_model):
    served = open_model(
        model(
            [node("Neg", "t", "y"), node("Relu", "x", "t")],
            [tensor("x")],
            [tensor("y"), tensor("x")],
        ),
        fallback=False,
    )
    got = served(x=floats(-1, 2))
    assert (got["y"].tolist(), got["x"].tolist()) == ([0, -2], [-1, 2])


@settings(max_examples=40)
@given(st.permutations(range(6)), st.randoms(use_true_random=False))
def test_any_order_of_nodes_is_put_right(order, random):
    names = ["x", *(f"t{n}" for n in range(5)), "y"]
    nodes = [
        node("Add", f"{names[n]} {random.choice(names[: n + 1])}", names[n + 1])
        for n in range(6)
    ]
    shuffled = model([nodes[n] for n in order], [tensor("x")], [tensor("y")])
    normalise.normalise(shuffled)
    onnx.checker.check_model(shuffled)
    assert [found.output[0] for found in shuffled.graph.node] == names[1:]


def test_two_branches_may_use_one_name_for_tensors_of_different_types(open_model):
    def branch(kind):
        nodes = [
            node("Cast", "x", "t", to=kind),
            node("Div", "t t", "q"),
            node("Cast", "q", "z", to=onnx.TensorProto.FLOAT),
        ]
        return graph(nodes, [], [tensor("z")])

    kinds = {
        "else_branch": onnx.TensorProto.INT32,
        "then_branch": onnx.TensorProto.FLOAT,
    }
    choice = node("If", "c", "y", **{key: branch(kind) for key, kind in kinds.items()})
    served = open_model(
        model([choice], [tensor("x"), tensor("c", "BOOL", [])], [tensor("y")])
    )
    assert np.isnan(served(x=floats(0), c=np.array(True))["y"])
    with pytest.raises(InvalidRequest, match="integer division by zero"):
        served(x=floats(0), c=np.array(False))


def stored_at(tensor_proto, offset):
    tensor_proto.ClearField("raw_data")
    tensor_proto.data_location = onnx.TensorProto.EXTERNAL
    tensor_proto.external_data.add(key="location", value="weights")
    tensor_proto.external_data.add(key="offset", value=str(offset))


@pytest.mark.parametrize("is_linked", [False, True], ids=["a file", "a link to one"])
def test_external_tensors_may_share_a_file_and_omit_their_length(
    open_model, tmp_path, is_linked
):
    w, b = np.eye(256, dtype=np.float32) * 2, np.arange(256, dtype=np.float32)
    nodes = [node("MatMul", "x w", "h"), node("Add", "h b", "y")]
    onnx_model = chain(nodes, ["n", 256], w=w, b=b)
    for initializer, offset in zip(
        onnx_model.graph.initializer, (0, w.nbytes), strict=True
    ):
        stored_at(initializer, offset)
    path = graphs.save(tmp_path / "model", onnx_model)
    blob = tmp_path / "blob" if is_linked else path.with_name("weights")
    blob.write_bytes(w.tobytes() + b.tobytes() + b"more")
    if is_linked:
        path.with_name("weights").symlink_to(blob)
        with pytest.raises(LoadError, match="a link that leads outside"):
            open_model(path)
        # In Hugging Face's cache, the graph is a link into the same folder.
        path.symlink_to(path.rename(tmp_path / "other blob"))
    served = open_model(path, fallback=False)
    assert_array_equal(served(x=np.ones((1, 256), np.float32))["y"], [b + 2])


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_a_sparse_initializer_may_have_external_values(open_model, tmp_path, indices):
    values = numpy_helper.from_array(floats(5, 7), "s")
    (tmp_path / "weights").write_bytes(values.raw_data)
    stored_at(values, 0)
    places = numpy_helper.from_array(np.array(indices), "places")
    onnx_model = chain([node("Add", "x s", "y")], [2, 2])
    onnx_model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, places, [2, 2])
    )
    served = open_model(graphs.save(tmp_path, onnx_model), fallback=False)
    assert_array_equal(served(x=np.ones((2, 2), np.float32))["y"], [[1, 6], [8, 1]])


@pytest.mark.parametrize("locale", [None, "xx_XX.UTF-8"])
def test_tf_idf_needs_no_installed_locale(open_model, locale):
    texts = ["The cat sat", "a DOG barked", "the dog and the cat"]
    fitted = TfidfVectorizer().fit(texts)
    onnx_model = to_onnx(
        fitted,
        initial_types=[("x", StringTensorType([None, 1]))],
        options={"locale": locale} if locale else None,
    )
    (got,) = open_model(onnx_model)(x=np.array(texts, object)[:, None]).values()
    assert_allclose(got, fitted.transform(texts).toarray(), atol=1e-6)


def test_a_missing_locale_with_its_own_letter_cases_is_a_load_error(
    open_model, monkeypatch
):
    monkeypatch.setattr(normalise, "_is_installed", lambda name: name == "C.UTF-8")
    lower = graphs.unary("StringNormalizer", "BYTES", locale="tr_TR.UTF-8")
    with pytest.raises(LoadError, match=r"needs the locale 'tr_TR\.UTF-8'"):
        open_model(lower)
