"""Settings files of version 1 still open."""

import pytest

from mlserver_onnx_openvino.config.settings import ModelOptions, parse_options
from mlserver_onnx_openvino.core.errors import LoadError


@pytest.mark.parametrize(
    ("stored", "now"),
    [
        ({"softmax": True}, {"activation": "softmax"}),
        ({"softmax": "false"}, {"activation": "none"}),
        ({"softmax": "auto"}, {}),
        ({"softmax": None}, {}),
        ({"softmax": False, "activation": "sigmoid"}, {"activation": "sigmoid"}),
    ],
)
def test_the_option_softmax_becomes_an_activation(stored, now):
    kind = {"type": "image_classification"}
    assert (
        parse_options(ModelOptions, {"pipeline": kind | stored}).pipeline == kind | now
    )


def test_a_user_s_pipeline_keeps_an_option_of_that_name():
    pipeline = {"type": "steps.Own", "softmax": True}
    assert parse_options(ModelOptions, {"pipeline": pipeline}).pipeline == pipeline


def test_a_softmax_that_is_no_flag_is_refused():
    pipeline = {"type": "image_classification", "softmax": "often"}
    with pytest.raises(LoadError, match=r"pipeline.*valid boolean"):
        parse_options(ModelOptions, {"pipeline": pipeline})
