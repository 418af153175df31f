import asyncio
import base64
import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.engine import engine
from mlserver_onnx_openvino.engine.runner import Runner
from mlserver_onnx_openvino.scheduling.scheduler import Scheduler
from mlserver_onnx_openvino.tasks.support.images import open_image
from tests.support import graphs, hub
from tests.support.gates import first_to_finish, held_back, until
from tests.support.graphs import model, node, tensor
from tests.support.tasks import Steps

RED, BLUE = (255, 0, 0), (0, 0, 255)


def top_left_pixel(channels_last=False):
    """Its three classes are the colours of the picture's first pixel."""
    shape = ["n", 8, 8, 3] if channels_last else ["n", 3, 8, 8]
    return model(
        [node("Slice", "x start end axes", "pixel"), node("Flatten", "pixel", "y")],
        [tensor("x", shape=shape)],
        [tensor("y", shape=["n", 3])],
        start=[0, 0],
        end=[1, 1],
        axes=[1, 2] if channels_last else [2, 3],
    )


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


async def colour(served, data):
    outputs = await served(image=np.array([data], object))
    return outputs["score"][0][np.argsort(outputs["label"][0])]


@pytest.mark.parametrize("channels_last", [False, True])
async def test_every_kind_of_file_shows_the_colours_that_a_viewer_would(
    load, channels_last
):
    pipeline = {"type": "image_classification", "activation": "none"}
    served = await load(top_left_pixel(channels_last), pipeline=pipeline)
    red = Image.new("RGB", (64, 64), RED)
    halves = red.copy()
    halves.paste(BLUE, (0, 32, 64, 64))
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    for data, expected in [
        (encoded(red), RED),
        (base64.b64encode(encoded(red)), RED),
        (b"data:image/png;base64," + base64.b64encode(encoded(red)), RED),
        (encoded(red, "WEBP", lossless=True), RED),
        (encoded(red.convert("P")), RED),
        (encoded(red.convert("CMYK"), "JPEG"), RED),
        (encoded(halves, "JPEG", exif=upside_down), BLUE),
        (encoded(Image.new("RGBA", (9, 9), (*RED, 0))), (255, 255, 255)),
        (encoded(Image.new("I;16", (9, 9), 0x8000)), (128, 128, 128)),
    ]:
        assert_allclose(await colour(served, data), expected, atol=4)


async def test_labels_of_another_count_are_a_load_error(load, tmp_path):
    (tmp_path / "labels.txt").write_text("colour\nred\ngreen\nblue\n")
    with pytest.raises(LoadError, match="4 lines for 3 classes"):
        await load(
            top_left_pixel(), tmp_path, pipeline={"type": "image_classification"}
        )


async def test_options_labels_and_refusals(load, tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfred\r\ngreen\r\nblue\r\n")
    options = {
        "resize": 16,
        "crop": 8,
        "mean": [0, 0.5, 0],
        "std": 0.5,
        "max_pixels": 10_000,
    }
    served = await load(
        top_left_pixel(), tmp_path, pipeline={"type": "image_classification", **options}
    )
    framed = Image.new("RGB", (64, 32), RED)
    framed.paste(BLUE, (18, 2, 46, 30))
    image = np.array([encoded(framed)], object)
    outputs = (await served.result({"image": image}, top_k=2)).outputs
    assert outputs["label"].tolist() == [[b"blue", b"red"]]
    # The scores are in the order of their size, so no label goes with a position.
    assert served.backend.info.labels_for(raw=False) == {}
    powers = np.exp([2, 0, -1])
    assert_allclose(outputs["score"], [powers[:2] / powers.sum()], rtol=1e-4)
    for data, message in [
        (b"hello", "expected a JPEG, PNG or WebP"),
        (encoded(framed, "GIF"), "expected a JPEG, PNG or WebP"),
        (encoded(framed)[:60], "broken"),
        (encoded(Image.new("L", (101, 100))), "max_pixels"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            await colour(served, data)


def test_a_mistyped_exif_tag_does_not_keep_a_picture_from_being_turned():
    # Orientation 6, and ImageWidth as a text.
    entries = struct.pack("<HHI4s", 0x0100, 2, 2, b"x") + struct.pack(
        "<HHII", 0x0112, 3, 1, 6
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    data = encoded(Image.new("RGB", (40, 20)), "JPEG", exif=exif)
    assert open_image(data, "RGB", 10**6, drops_alpha=False).size == (20, 40)


def first_score(open_model, folder, onnx_model, **options):
    """For a white picture."""
    opened = open_model(graphs.save(folder, onnx_model))
    steps = Steps(opened, folder, {"type": "image_classification", **options})
    return steps(image=[encoded(Image.new("RGB", (9, 9), "white"))])["score"][0, 0]


@pytest.mark.parametrize("ends_in_sigmoid", [True, False])
def test_a_single_score_goes_through_one_sigmoid(open_model, tmp_path, ends_in_sigmoid):
    mean = node("ReduceMean", "x axes", "m")
    last = node("Sigmoid" if ends_in_sigmoid else "Identity", "f", "y")
    graph = graphs.chain(
        [mean, node("Flatten", "m", "f"), last], ["n", 3, 8, 8], axes=[1, 2, 3]
    )
    assert first_score(open_model, tmp_path, graph, mean=259) == pytest.approx(
        0.018, 0.01
    )


def test_settings_override_the_processor_s_file(open_model, tmp_path):
    def white(**options):
        return first_score(
            open_model, tmp_path, top_left_pixel(), softmax=False, **options
        )

    assert white(mean=0) == white(mean=[0, 0, 0]) == pytest.approx(1)
    vit = {"image_processor_type": "ViTImageProcessor", "size": 8, "image_std": 0.25}
    hub.write(tmp_path, preprocessor_config=vit)
    assert [white(), white(mean=0), white(mean=55, std=2)] == pytest.approx([2, 4, 100])
    hub.write(tmp_path, preprocessor_config={"image_processor_type": "Novel"})
    with pytest.raises(LoadError, match="'Novel' is not one that we know"):
        white()
    assert white(resize=8, scale=2) == 510


TIMM = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 8, 8], "crop_pct": 0.8}


def export():
    made = top_left_pixel()
    made.graph.input[0].name = made.graph.node[0].input[0] = "pixel_values"
    made.graph.output[0].name = made.graph.node[1].output[0] = "logits"
    return made


@pytest.mark.parametrize("config", [TIMM, {"pretrained_cfg": TIMM}])
async def test_a_timm_folder_is_preprocessed_as_its_config_says(
    load_here, tmp_path, config
):
    folder = hub.write(tmp_path / "m", config=config | {"label_names": [*"rgb"]})
    served = await load_here(export(), folder)
    # Of its margins of 3 and 2, torchvision takes 2 at the left and 1 at the top.
    picture = Image.new("RGB", (11, 10), BLUE)
    picture.putpixel((2, 1), RED)
    reply = await served(image=np.array([encoded(picture)], object))
    assert reply["label"][0, 0] == b"r"
    assert_allclose(reply["score"][0, 0], 1 / (1 + 2 * np.exp(-4)), rtol=1e-5)


async def test_pictures_are_refused_if_nothing_says_how_to_scale_them(
    load_here, tmp_path
):
    served = await load_here(export(), hub.write(tmp_path / "m", config={}))
    assert (
        "Add the original model's preprocessor_config"
        in served.backend.info.task_problem
    )


async def test_many_images_run_in_pieces_and_a_single_one_passes(
    load_here, monkeypatch
):
    pipeline = {"type": "image_classification", "top_k": 1}
    served = await load_here(top_left_pixel(), pipeline=pipeline, threads=1)
    files = [encoded(Image.new("RGB", (8, 8), colour)) for colour in (RED, BLUE)]
    with held_back(monkeypatch, Runner, "run") as entered:
        many = asyncio.create_task(
            served.result({"image": np.array(files * 128, object)})
        )
        await until(entered.is_set)
        single = asyncio.create_task(served(image=np.array(files[:1], object)))
        await until(lambda: served.backend.statistics().queued)
    assert await first_to_finish(many, single) is single
    assert single.result()["label"] == b"0"
    assert (await many).outputs["label"].ravel().tolist() == [b"0", b"2"] * 128
    assert many.result().batch_rows == (1,) * 256
    with pytest.raises(InvalidRequest, match="element 2 of input 'image'"):
        await served(image=np.array([*files, b"junk"], object))


@pytest.mark.parametrize(("seconds_for_four", "rows"), [(0.02, 4), (0.039, 1)])
async def test_callers_share_a_run_without_a_setting_only_where_that_is_faster(
    load_here, monkeypatch, seconds_for_four, rows
):
    def fastest_times(runs, turns):
        for run in runs:
            run()
        return [0.01, seconds_for_four][: len(runs)]

    monkeypatch.setattr(engine, "MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr(engine, "fastest_times", fastest_times)
    monkeypatch.setattr(Scheduler, "_is_quick", lambda *_: False)
    pipeline = {"type": "image_classification", "activation": "none"}
    served = await load_here(top_left_pixel(), pipeline=pipeline, instances=1)
    colours = [(n, 100, 200) for n in range(5)]

    def ask(each):
        image = hub.texts(encoded(Image.new("RGB", (8, 8), each)))
        return asyncio.create_task(served.result({"image": image}))

    with held_back(monkeypatch, Runner, "run") as entered:
        first = ask(colours[0])
        await until(entered.is_set)
        others = list(map(ask, colours[1:]))
        await until(lambda: served.backend.statistics().queued == 4)
    results = await asyncio.gather(first, *others)
    assert max(size for each in results for size in each.batch_rows) == rows
    assert [tuple(each.outputs["score"][0][::-1]) for each in results] == colours
    assert served.backend.info.declared_batch_size == 0
