"""A tiny model for each of the tasks that take images or questions."""

import io

import numpy as np
from PIL import Image

from tests.support import graphs, hub
from tests.support.generators import Writer
from tests.support.graphs import model, node, tensor

PIXELS = tensor("pixel_values", shape=["n", 3, "h", "w"])
PLAIN = {"do_normalize": False}


def red_picture():
    Image.new("RGB", (40, 20), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def save_image_model(folder, output, **config):
    """Its output is the mean colour."""
    nodes = [
        node("GlobalAveragePool", "pixel_values", "m"),
        node("Flatten", "m", output),
    ]
    graphs.save(folder, model(nodes, [PIXELS], [tensor(output, shape=["n", 3])]))
    processor = {"image_processor_type": "ViTImageProcessor", "size": 4}
    return hub.write(folder, config=config, preprocessor_config=processor)


def save_reader(folder):
    """An answer starts at an a, and ends at a b. [CLS] is both, but less so."""
    tables = {"start": [0, 0, 5, 0, 9, 0, 0, 0], "end": [0, 0, 5, 0, 0, 9, 0, 0]}
    nodes = [node("Gather", f"{side} input_ids", f"{side}_logits") for side in tables]
    outputs = [tensor(f"{side}_logits", shape=["n", "t"]) for side in tables]
    constants = {side: np.float32(table) for side, table in tables.items()}
    graph = model(nodes, hub.TOKENS, outputs, **constants)
    return hub.save(folder, graph, config={"max_position_embeddings": 24})


def save_detector(folder, model_type, classes, size, has_mask=False):
    """Its first box has the mean colour as its logits. The second has fixed ones, and
    the height and width of the pixels as its sides, in thousandths."""
    w = Writer()
    op = w.op
    mean = op("Unsqueeze", op("ReduceMean", "pixel_values", [2, 3], keepdims=0), [1])
    op(
        "Add",
        op("Mul", mean, np.float32([[6], [0]])),
        np.float32([[0, 0, 0], [-9, 1, 0]]),
        name="logits",
    )
    sides = op("Cast", op("Gather", op("Shape", "pixel_values"), [0, 0, 3, 2]), to=1)
    boxes = op("Mul", sides, np.float32([[0] * 4, [0, 0, 0.001, 0.001]]))
    boxes = op("Add", boxes, np.float32([[0.5, 0.25, 0.5, 0.5], [0, 0, 0, 0]]))
    op("Add", op("Mul", op("ReduceMax", mean, [2]), 0.0), boxes, name="pred_boxes")
    inputs = [PIXELS, *[tensor("pixel_mask", "INT64", ["n", 64, 64])] * has_mask]
    ends = [
        tensor("logits", shape=["n", 2, 3]),
        tensor("pred_boxes", shape=["n", 2, 4]),
    ]
    graphs.save(folder, graphs.model(w.nodes, inputs, ends, **w.constants))
    config = {"model_type": model_type, "id2label": dict(enumerate(classes))}
    processor = PLAIN | {"image_processor_type": "DetrImageProcessor", "size": size}
    return hub.write(folder, config=config, preprocessor_config=processor)
