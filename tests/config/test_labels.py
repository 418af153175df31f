import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.labels import labels_by_output, read_labels
from mlserver_onnx_openvino.core.tensors import Signature, TensorSpec

LABEL = st.text(
    st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff \t"), min_size=1
)


@given(
    st.lists(LABEL, min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", " \n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(0, 2),
)
def test_labels_are_the_same_however_the_file_was_saved(
    tmp_path, labels, line_end, encoding, ends
):
    text = line_end.join(labels) + line_end * ends
    (tmp_path / "labels.txt").write_bytes(text.encode(encoding))
    assert read_labels([tmp_path]) == tuple(labels)


@pytest.mark.parametrize(
    ("shape", "may_fit"),
    [((-1, 2), True), ((2,), True), ((-1, -1), True), ((-1, 3), False), ((-1,), False)],
)
def test_labels_go_only_with_outputs_that_can_have_as_many_classes(shape, may_fit):
    signature = Signature(
        (TensorSpec("x", "FP32", (-1, 4)),), (TensorSpec("y", "FP32", shape),)
    )
    assert ("y" in labels_by_output(signature, ("cat", "dog"), {})) == may_fit


def test_a_graph_s_own_labels_stay_with_their_output():
    outputs = tuple(TensorSpec(name, "FP32", (-1, 2)) for name in ("scores", "other"))
    own = {"scores": ("no", "yes")}
    assert labels_by_output(Signature((), outputs), ("title", "a", "b"), own) == own
