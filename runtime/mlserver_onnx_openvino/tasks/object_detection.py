"""`object_detection`: an image in, the labels and boxes of what it shows out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from ..config.hub.processors import read_detector
from ..config.settings import Count
from ..core.errors import LoadError
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors, TensorSpec
from .agreement import Measure, as_matches
from .base import TaskModel
from .detection import ModelMetadata
from .support.image_task import ImageOptions, Images, ImageTask
from .support.scores import ClassNames, activate, columns

if TYPE_CHECKING:
    from PIL import Image

_Share = Annotated[float, Field(ge=0, le=1)]
# By model type. These give each box its likeliest class, of which the last is nothing.
_BY_SOFTMAX = ("detr", "table-transformer", "yolos")
# These score each class of each box by itself, and keep the best pairs: this many, or
# as many as there are boxes.
_BY_SIGMOID = {
    **dict.fromkeys(("conditional_detr", "deformable_detr", "dab-detr"), 100),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine"), None),
}
_YOLOS_PATCH = 16
# Two boxes are of the same object if they share this much of their joint area.
_SAME_OVERLAP = 0.8


class _Options(ImageOptions):
    # It bounds the longer side, if `resize` is the shorter one.
    longest: Count = 1333
    threshold: _Share = 0.5


class _Parameters(Parameters):
    threshold: _Share | None = None


class _Candidates(NamedTuple):
    """The boxes of one image, best first."""

    labels: list[str]
    scores: Array
    boxes: Array


def _same_objects(expected: Tensors, actual: Tensors) -> Array:
    a = expected["box"][:, None]
    b = actual["box"][None]
    shared = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    overlap = shared.clip(0).prod(-1)
    joint = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)) - overlap
    same = overlap >= _SAME_OVERLAP * joint
    for key in ("label", "index"):
        same &= expected[key][:, None] == actual[key][None]
    matched = min(same.any(1).sum(), same.any(0).sum())
    return as_matches(int(matched), *same.shape)


class ObjectDetection(ImageTask):
    """For DETR's family, which gives a fixed number of boxes and their classes."""

    name = "object_detection"
    options_type = _Options
    parameters_type = _Parameters
    measure = Measure("same objects", _same_objects, takes_any_shapes=True)
    has_variable_results = True
    exports = {"ForObjectDetection": "object-detection"}
    outputs = (
        TensorSpec("label", "BYTES", (-1,)),
        TensorSpec("score", "FP32", (-1,)),
        TensorSpec("box", "FP32", (-1, 4)),
        TensorSpec("index", "INT64", (-1,)),
    )
    options: _Options

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        takes_pixels = metadata.graph.input_names - {"pixel_mask"} == {"pixel_values"}
        has_boxes = metadata.outputs.keys() >= {"logits", "pred_boxes"}
        return takes_pixels and has_boxes and "pred_masks" not in metadata.outputs

    def __init__(self, options: _Options, model: TaskModel) -> None:
        super().__init__(options, model)
        shapes = {
            spec.name: spec.shape or (-1,) for spec in model.plan.signature.outputs
        }
        if not shapes.keys() >= {"logits", "pred_boxes"}:
            raise LoadError(f"{self.name} needs the outputs logits and pred_boxes")
        self._kind = self.config.model_type
        known = [*_BY_SOFTMAX, *_BY_SIGMOID]
        if self._kind not in known:
            raise LoadError(
                f"we cannot read the scores of model_type {self._kind!r} in config.json"
                f", but only those of {', '.join(known)}"
            )
        if self.options.crop:
            raise LoadError("pipeline.crop would move the boxes: use `resize` alone")
        self._has_no_object_class = self._kind in _BY_SOFTMAX
        self._names = ClassNames(
            model, self.config, shapes["logits"][-1] - self._has_no_object_class
        )
        is_free = self.graph_size == (-1, -1)
        self.has_one_size = not (is_free and isinstance(self.options.resize, int))

    def declared_steps(self, model: TaskModel) -> dict[str, Any]:
        return read_detector(model.folders)

    def fitted(self, image: "Image.Image") -> "Image.Image":
        from .support.images import resize_and_crop, resize_within

        options = self.options
        resample = options.resample
        if self.has_one_size:
            # The whole image is squeezed in, so that its boxes scale back.
            return resize_and_crop(image, self.size, self.size, resample, False)
        assert isinstance(options.resize, int)
        multiple = _YOLOS_PATCH if self._kind == "yolos" else 1
        return resize_within(image, options.resize, options.longest, multiple, resample)

    def split(self, outputs: Tensors, items: Sequence[Images]) -> list[Any]:
        logits, boxes = (
            outputs[k].astype(np.float32) for k in ("logits", "pred_boxes")
        )
        return [list(map(self._candidates, logits, boxes, items[0].sizes))]

    def _candidates(
        self, logits: Array, boxes: Array, size: tuple[int, int]
    ) -> _Candidates:
        names = self._names.of(logits.shape[1] - self._has_no_object_class)
        if self._has_no_object_class:
            scores = activate(logits, "softmax")[:, :-1]
            rows = np.argsort(-scores.max(1), kind="stable")
            classes = scores.argmax(1)[rows]
        else:
            scores = activate(logits, "sigmoid")
            count = _BY_SIGMOID[self._kind]
            best = np.argsort(-logits.ravel(), kind="stable")[: count or len(logits)]
            rows, classes = np.divmod(best, logits.shape[1])
        centres = boxes[rows, :2]
        halves = boxes[rows, 2:] / 2
        corners = np.hstack([centres - halves, centres + halves]) * np.array(
            size * 2, np.float32
        )
        return _Candidates([names[n] for n in classes], scores[rows, classes], corners)

    def postprocess(
        self, results: Sequence[Any], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        requested = parameters.threshold
        threshold = self.options.threshold if requested is None else requested
        images = enumerate(each for run in results for each in run)
        rows = (
            (*row, number) for number, each in images for row in zip(*each, strict=True)
        )
        return columns(self.outputs, [row for row in rows if row[1] > threshold])


TASK = ObjectDetection
