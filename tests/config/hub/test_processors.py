"""Each image processor's meaning."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.hub.processors import read_processor
from mlserver_onnx_openvino.core.errors import LoadError
from tests.support import hub
from tests.support.strategies import json_values

SQUARE = (224, 224)


def read(folder, name, model_type="", **values):
    file = {"image_processor_type": name and f"{name}ImageProcessor", **values}
    return read_processor([hub.write(folder, preprocessor_config=file)], model_type)


@pytest.mark.parametrize(
    ("name", "values", "resize", "crop"),
    [
        ("ConvNext", {"size": 224, "crop_pct": 0.875}, 256, SQUARE),
        ("ConvNext", {"size": {"shortest_edge": 384}}, (384, 384), None),
        ("ViT", {"size": 224, "do_center_crop": True, "crop_size": 9}, SQUARE, None),
        ("DeiT", {}, (256, 256), SQUARE),
        ("Beit", {"size": 224, "do_center_crop": False}, SQUARE, None),
        ("CLIP", {"size": 224, "crop_size": 224}, 224, SQUARE),
        ("MobileNetV2", {}, 256, SQUARE),
        ("Levit", {}, 256, SQUARE),
        ("PoolFormer", {}, 248, SQUARE),
    ],
)
def test_the_geometry(tmp_path, name, values, resize, crop):
    found = read(tmp_path, name, **values)
    assert (found["resize"], found["crop"]) == (resize, crop)


@pytest.mark.parametrize(
    ("name", "values", "white"),
    [
        ("ViT", {}, 1),
        ("ViT", {"do_normalize": False, "do_rescale": False}, 255),
        ("ViT", {"image_mean": 0, "image_std": [0.25] * 3}, 4),
        ("EfficientNet", {}, 2),
        ("EfficientNet", {"rescale_offset": True, "include_top": False}, -1),
    ],
)
def test_what_a_white_pixel_becomes(tmp_path, name, values, white):
    found = read(tmp_path, name, **values)
    assert np.allclose(
        (255 * found["scale"] - np.array(found["mean"])) / found["std"], white
    )


def test_the_model_s_type_stands_in_for_a_missing_name(tmp_path):
    assert read(tmp_path, "", "resnet", size=224)["resize"] == 256


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("MobileViT", {}, "'MobileViTImageProcessor' is not one that we know"),
        ("CLIP", {"size": 200}, "crop does not fit"),
        ("CLIP", {"do_center_crop": False}, "a size of its own"),
        (
            "Bit",
            {"size": {"shortest_edge": 224, "longest_edge": 300}},
            "expected a height",
        ),
    ],
)
def test_nothing_is_approximated(tmp_path, name, values, message):
    with pytest.raises(LoadError, match=message):
        read(tmp_path, name, **values)


def test_any_file_is_read_or_refused(tmp_path):
    keys = st.sampled_from(
        ["size", "crop_size", "crop_pct", "resample", "image_mean", "image_std"]
    )

    @given(
        st.sampled_from(["ConvNext", "CLIP", "PoolFormer", "EfficientNet"]),
        st.dictionaries(keys, json_values, max_size=2),
    )
    def check(name, values):
        try:
            found = read(tmp_path, name, **values)
        except LoadError as error:
            assert "preprocessor_config.json" in str(error)
        else:
            assert found["crop"] or len(found["resize"]) == 2

    check()
