"""`image_classification`: a picture in, the likeliest labels and their scores out."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from ..config.hub.model_config import Activation, Config, read_config
from ..config.hub.processors import FILE, read_processor
from ..config.hub.timm import read_timm
from ..config.settings import Count, Options, parse_options
from ..core.errors import InvalidRequest, LoadError
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors, TensorSpec
from ..engine.engine import Engine
from .base import GraphTask, TaskModel, choose_output
from .support.agreement import SAME_LABEL
from .support.detection import Clues
from .support.samples import filled, sample_picture
from .support.scores import OUTPUTS, Classes

_Size = Count | tuple[Count, Count]
_Positive = Annotated[float, Field(gt=0)]
# A tiny file becomes a full-sized tensor, so the request size limit is no bound here.
_MOST_IMAGES = 256
_STEPS = {"resize", "crop", "mean", "std", "scale"}


class _Options(Options):
    # A number is the shorter side; a pair is [height, width].
    resize: _Size | None = None
    crop: _Size | None = None
    resample: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = (
        "bilinear"
    )
    # Each pixel in 0..255 becomes (pixel * scale - mean) / std.
    scale: _Positive | None = None
    mean: float | list[float] | None = None
    std: _Positive | list[_Positive] | None = None
    top_k: Count = 5
    activation: Activation | None = None
    output: str | None = None
    max_pixels: Count = 50_000_000


class _Parameters(Parameters):
    top_k: PositiveInt | None = None


class ImageClassification(GraphTask):
    """An item is the files of one run, and the row of the first in its request."""

    name, options_type, parameters_type = "image_classification", _Options, _Parameters
    extra, measure = "image", SAME_LABEL
    inputs = (TensorSpec("image", "BYTES", (-1,)),)
    outputs = OUTPUTS
    _keeps_hidden_colours = _is_from_timm = False
    _rows_a_run = 1

    @staticmethod
    def detect(clues: Clues) -> bool:
        config = clues.config
        return (
            clues.graph.input_names == {"pixel_values"}
            and (config.is_for("ForImageClassification") or not config.architectures)
            and len(clues.outputs.get("logits", ())) == 2
        )

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, Any]]]:
        return [(filled(cls.inputs, sample_picture() or b""), {})]

    def __init__(self, options: _Options, model: TaskModel) -> None:
        from .support import pictures

        self._pictures, config = pictures, read_config(model.folders)
        options = self._options = self._with_files(options, model, config)
        self._input, *others = model.plan.signature.inputs
        shape = list(self._input.shape or ())
        if others or len(shape) != 4:
            raise LoadError(
                "image_classification: expected a graph with one input of rank 4"
            )
        self._channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        channels = shape.pop(3 if self._channels_last else 1)
        if channels not in (1, 3, -1):
            raise LoadError(
                f"image_classification: expected 1 or 3 channels, got {channels}"
            )
        self._mode = "L" if channels == 1 else "RGB"
        self._size = self._final_size((shape[1], shape[2]))
        mean, std = self._per_channel("mean", 0), self._per_channel("std", 1)
        # Means and deviations up to 1 are those of pixels in 0..1.
        is_given = options.mean is not None or options.std is not None
        in_unit_range = is_given and max(*mean, *std) <= 1
        scale = options.scale or (1 / 255 if in_unit_range else 1)
        self._gain, self._offset = np.float32(scale) / std, -mean / std
        changes_pixels = np.any(self._gain != 1) or np.any(self._offset)
        if self._input.dtype.kind != "f" and changes_pixels:
            raise LoadError(
                "image_classification: the graph takes integers; "
                "remove scale, mean and std"
            )
        output = choose_output(model, options.output, "logits")
        self._output = output.name
        self._classes = Classes(model, output, config, options.activation)

    def _with_files(
        self, options: _Options, model: TaskModel, config: Config
    ) -> _Options:
        """The settings, laid over what preprocessor_config.json says."""
        own = options.model_dump(exclude_unset=True)
        has_geometry = not own.keys().isdisjoint(("resize", "crop"))
        try:
            declared = read_processor(model.folders, config.model_type)
            if not declared:
                declared = read_timm(model.folders)
                self._is_from_timm = bool(declared) and not has_geometry
        except LoadError:
            if has_geometry and not own.keys().isdisjoint(("mean", "std", "scale")):
                return options
            raise
        needs_steps = model.is_detected or config.is_for("ForImageClassification")
        if needs_steps and not (declared or own.keys() & _STEPS):
            raise LoadError(
                f"no file says how to scale its pixels. Add the original model's {FILE}"
                ', or set "pipeline": {"type": "image_classification"} in '
                "parameters.extra, with its `mean`, `std` or `scale`"
            )
        # transformers shows whatever colour a transparent pixel holds.
        self._keeps_hidden_colours = bool(declared) and not has_geometry
        if has_geometry:  # The two only make sense together.
            declared |= {"resize": None, "crop": None}
        if np.max(np.append(own.get("mean", 0), own.get("std", 0))) > 1:
            declared.pop("scale", None)  # These are for pixels in 0..255.
        return parse_options(_Options, declared | own, FILE)

    def _final_size(self, of_graph: tuple[int, int]) -> tuple[int, int]:
        options = self._options
        given = options.crop or options.resize
        size = (given, given) if isinstance(given, int) else given
        if -1 not in of_graph and (
            not size or (not options.crop and isinstance(given, int))
        ):
            return of_graph
        if size is None:
            raise LoadError(
                "image_classification: the graph takes any size; set resize or crop"
            )
        if any(
            fixed not in (-1, wanted)
            for fixed, wanted in zip(of_graph, size, strict=True)
        ):
            raise LoadError(
                f"image_classification: the graph takes {list(of_graph)}, "
                f"not {list(size)}"
            )
        return size

    def _per_channel(self, key: str, default: float) -> Array:
        given = getattr(self._options, key)
        values = np.array(default if given is None else given, np.float32).ravel()
        if len(values) not in (1, len(self._mode)):
            raise LoadError(
                f"pipeline.{key}: expected {len(self._mode)} value(s), "
                f"got {len(values)}"
            )
        return values

    def prepare(self, engine: Engine) -> None:
        self._rows_a_run = max(engine.max_batch_size, 1)

    def is_quick(self, request: InferRequest) -> bool:
        return True

    def preprocess(
        self, request: InferRequest, parameters: _Parameters
    ) -> list[tuple[int, Array]]:
        """A few kilobytes become megabytes of pixels, so `collate` decodes them."""
        files, rows = request.inputs["image"], (self._input.shape or (-1,))[0]
        count = len(files)
        if not 1 <= count <= _MOST_IMAGES or count % max(rows, 1):
            multiple = f", in multiples of {rows}" * (rows > 1)
            raise InvalidRequest(
                f"input 'image': expected 1 to {_MOST_IMAGES} images{multiple}, "
                f"got {count}"
            )
        each = rows if rows > 0 else self._rows_a_run
        return [(first, files[first : first + each]) for first in range(0, count, each)]

    def collate(self, items: Sequence[tuple[int, Array]]) -> Tensors:
        ((first, files),), options = items, self._options
        resize = options.resize or (min(self._size) if options.crop else self._size)
        batch = np.empty((len(files), *self._size, len(self._mode)), np.float32)
        for row, data in enumerate(files):
            try:
                picture = self._pictures.open_picture(
                    data, self._mode, options.max_pixels, self._keeps_hidden_colours
                )
                picture = self._pictures.resize_and_crop(
                    picture, resize, self._size, options.resample, self._is_from_timm
                )
            except InvalidRequest as error:
                raise error.within(f"element {first + row} of input 'image'") from None
            batch[row] = np.atleast_3d(np.asarray(picture))
        batch *= self._gain
        batch += self._offset
        ordered = batch if self._channels_last else batch.transpose(0, 3, 1, 2)
        return {self._input.name: np.ascontiguousarray(ordered, self._input.dtype)}

    def split(
        self, outputs: Tensors, items: Sequence[tuple[int, Array]]
    ) -> list[Array]:
        return [outputs[self._output].astype(np.float32).reshape(len(items[0][1]), -1)]

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        top_k = parameters.top_k or self._options.top_k
        return self._classes.best(np.concatenate(results), top_k)


TASK = ImageClassification
