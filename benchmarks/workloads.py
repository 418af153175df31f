"""The models and requests that are measured."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.support import graphs, v2
from tests.support.server import PROJECT

MINILM = "Xenova/all-MiniLM-L6-v2"
DIGITS = PROJECT / "models/mnist-onnx-openvino/v0.1.0/model.onnx"
RESNET = PROJECT / "models/resnet/1/model.onnx"


@dataclass(frozen=True)
class Workload:
    onnx: bytes = field(repr=False)
    inputs: dict[str, np.ndarray]
    # 0 where stacking requests costs more than it saves. The same for us and Triton.
    max_batch_size: int


@dataclass(frozen=True)
class Row:
    model: str
    encoding: str
    connections: int

    def __str__(self) -> str:
        lone = ", one connection" if self.connections == 1 else ""
        return f"{self.model} {self.encoding}{lone}"


ROWS = [
    Row("digit", "JSON", 32),
    Row("digit", "np_gzip", 32),
    Row("digit", "gRPC", 16),
    Row("digit", "JSON", 1),
    Row("photo", "JSON", 4),
    Row("photo", "np_gzip", 4),
    Row("photo", "gRPC", 4),
    Row("photo", "binary", 4),
    Row("text", "JSON", 16),
]


def photo() -> np.ndarray:
    """A photograph from scikit-learn, prepared as for an ImageNet model."""
    picture = Image.fromarray(load_sample_image("china.jpg")).resize((383, 256))
    pixels = np.asarray(picture.crop((80, 16, 304, 240))) / 255
    normalised = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


@functools.cache
def workload(name: str) -> Workload:
    if name == "digit":
        pixels = np.asarray(Image.open(PROJECT / "examples/digits/seven.png"), "f")
        return Workload(DIGITS.read_bytes(), {"input-0": pixels[None, ..., None]}, 32)
    if name == "photo":
        pool = graphs.model(
            [graphs.node("GlobalAveragePool", "x", "y")],
            [graphs.tensor("x", shape=["n", 3, 224, 224])],
            [graphs.tensor("y", shape=["n", 3, 1, 1])],
        )
        return Workload(pool.SerializeToString(), {"x": photo()}, 0)
    ids = np.array([[101, *range(2000, 2014), 102]])
    inputs = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "token_type_ids": ids * 0,
    }
    return Workload(
        Path(hf_hub_download(MINILM, "onnx/model.onnx")).read_bytes(), inputs, 32
    )


def request(
    model: str, encoding: str, inputs: dict[str, np.ndarray]
) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    if encoding == "gRPC":
        return v2.grpc_request(model, **inputs).SerializeToString(), {}
    if encoding == "binary":
        framed = v2.framed(**inputs)
        return framed["data"], framed["headers"]
    message = (v2.zipped if encoding == "np_gzip" else v2.plain)(**inputs)
    return json.dumps(message).encode(), {"Content-Type": "application/json"}
