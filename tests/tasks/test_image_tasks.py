"""Picture vectors and boxes, on tiny graphs that look at the mean colour."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.tasks.registry import TASKS
from mlserver_onnx_openvino.tasks.support.images import open_image
from tests.support import graphs, hub
from tests.support.generators import Writer
from tests.support.graphs import tensor
from tests.support.hub import texts
from tests.support.task_models import save_detector

PIXELS = tensor("pixel_values", shape=["n", 3, "h", "w"])
PLAIN = {"do_normalize": False}


def picture(colour, size=(40, 20), turned=False):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if turned else 1
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def embedder(folder, outputs, **config):
    """Each output is a multiple of the mean colour. The tokens are 1 and 2 times it."""
    w = Writer()
    mean = w.op("ReduceMean", "pixel_values", [2, 3], keepdims=0)
    w.op(
        "Mul",
        w.op("Unsqueeze", mean, [1]),
        np.float32([[1], [2]]),
        name="last_hidden_state",
    )
    w.op("Mul", mean, -1.0, name="pooler_output")
    w.op("Mul", mean, 5.0, name="image_embeds")
    shapes = {"last_hidden_state": ["n", 2, 3]}
    ends = [tensor(name, shape=shapes.get(name, ["n", 3])) for name in outputs.split()]
    graphs.save(folder, graphs.model(w.nodes, [PIXELS], ends, **w.constants))
    processor = PLAIN | {"image_processor_type": "ViTImageProcessor", "size": 8}
    return hub.write(folder, config=config, preprocessor_config=processor)


@pytest.mark.parametrize(
    ("outputs", "config", "pipeline", "factor"),
    [
        ("last_hidden_state", {"model_type": "dinov2"}, None, 1),
        (
            "last_hidden_state pooler_output",
            {"model_type": "clip_vision_model"},
            None,
            -1,
        ),
        (
            "last_hidden_state pooler_output image_embeds",
            {"model_type": "clip"},
            None,
            5,
        ),
        (
            "last_hidden_state pooler_output",
            {"model_type": "vit", "architectures": ["ViTForImageClassification"]},
            None,
            1,
        ),
        ("last_hidden_state pooler_output", {}, {"pooling": "mean"}, 1.5),
        ("image_embeds", {}, {"normalize": True}, 1),
    ],
)
async def test_the_vector_is_that_of_the_models_library(
    load_here, tmp_path, outputs, config, pipeline, factor
):
    extra = {"pipeline": {"type": "image_embedding", **pipeline}} if pipeline else {}
    served = await load_here(None, embedder(tmp_path / "m", outputs, **config), **extra)
    found = await served(image=texts(picture("red"), picture("blue", (9, 70))))
    assert np.allclose(found["embedding"], np.eye(3)[[0, 2]] * factor, atol=1e-5)


async def test_tokens_of_an_unknown_model_are_not_pooled_by_a_guess(
    load_here, tmp_path
):
    folder = embedder(
        tmp_path / "m", "last_hidden_state", model_type="clip_vision_model"
    )
    assert (
        '"pooling": "cls"' in (await load_here(None, folder)).backend.info.task_problem
    )


async def test_a_vector_without_its_projection_is_not_served(load_here, tmp_path):
    folder = embedder(
        tmp_path / "m",
        "last_hidden_state pooler_output",
        model_type="clip_vision_model",
        architectures=["CLIPVisionModelWithProjection"],
    )
    assert "projection" in (await load_here(None, folder)).backend.info.task_problem


async def test_boxes_are_in_the_pixels_of_the_picture_as_it_is_shown(
    load_here, tmp_path
):
    size = {"shortest_edge": 100, "longest_edge": 250}
    folder = save_detector(
        tmp_path / "m", "detr", ["red", "green"], size, has_mask=True
    )
    served = await load_here(None, folder, max_batch_size=4)
    files = texts(
        picture("red"), picture("blue", (300, 30)), picture("lime", turned=True)
    )
    found = await served(image=files)
    assert found["index"].tolist() == [0, 0, 1, 2, 2]
    assert found["label"].tolist() == [b"red", b"green", b"green", b"green", b"green"]
    assert np.allclose(
        found["score"][:2],
        [np.exp(6) / (np.exp(6) + 2), 1 / (1 + np.exp(-1))],
        atol=1e-4,
    )
    assert np.allclose(found["box"][[0, 3]], [[10, 0, 30, 10], [5, 0, 15, 20]])
    # The graph got 200 by 100 pixels, 250 by 25, and 100 by 200.
    seen = found["box"][[1, 2, 4], 2:] * 2000 / [[40, 20], [300, 30], [20, 40]]
    assert np.allclose(seen, [[200, 100], [250, 25], [100, 200]])
    surer = (await served.result({"image": files}, threshold=0.9)).outputs
    assert surer["index"].tolist() == [0, 2]
    none = (await served.result({"image": files}, threshold=1)).outputs
    assert none["box"].shape == (0, 4)
    compare = TASKS["object_detection"].measure.compare
    assert [compare(found, other).mean() for other in (found, surer, none)] == [
        1,
        4 / 7,
        0,
    ]


async def test_a_detector_without_a_class_for_nothing_scores_by_sigmoid(
    load_here, tmp_path
):
    size = {"height": 16, "width": 32}
    served = await load_here(
        None, save_detector(tmp_path / "m", "rt_detr", "rgb", size)
    )
    found = await served(image=texts(picture("blue")))
    assert found["label"].tolist() == [b"b", b"g"]
    assert np.allclose(found["score"], 1 / (1 + np.exp([-6, -1])))


async def test_a_detector_that_we_do_not_know_serves_only_its_graph(
    load_here, tmp_path
):
    served = await load_here(None, save_detector(tmp_path / "m", "other", "rg", 64))
    assert "model_type 'other'" in served.backend.info.task_problem


@pytest.mark.parametrize(
    ("source", "is_checked"), [("ones", False), ("pixel_values", True)]
)
def test_resizing_a_mask_of_ones_needs_no_check_at_each_size(
    open_model, source, is_checked
):
    w = Writer()
    shape = w.op("Shape", "pixel_values")
    w.op("ConstantOfShape", shape, name="zeros")
    w.op("Cast", "zeros", to=1, name="ones")
    sizes = w.op("Mul", shape, [1, 1, 2, 3])
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    resized = w.op("Resize", source, "", "", sizes, **modes)
    w.op("Add", resized, w.op("ReduceMax", "pixel_values"), name="y")
    opened = open_model(w.model([PIXELS], ["y"]))
    assert opened.plan.guards.size_sensitive == is_checked
    found = opened(pixel_values=np.ones((1, 3, 5, 11), "f"))["y"]
    assert found.shape == (1, 3, 10, 33) and (found == 1 + is_checked).all()


def test_a_jpeg_with_endless_scans_is_refused():
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG", progressive=True)
    start, marker, last_scan = file.getvalue()[:-2].rpartition(b"\xff\xda")
    assert open_image(file.getvalue(), "RGB", 10**6, False).size == (64, 64)
    with pytest.raises(InvalidRequest, match="over 100 progressive scans"):
        open_image(
            start + (marker + last_scan) * 200 + b"\xff\xd9", "RGB", 10**6, False
        )
