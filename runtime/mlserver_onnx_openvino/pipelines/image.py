"""`image_classification`: a picture in, the likeliest labels and their scores out."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from ..core.errors import InvalidRequest, LoadError
from ..core.parameters import whole_number
from ..core.settings import Count, Options, parse_options
from ..core.tensors import Array, Tensors, TensorSpec
from .common import FIRST_ROW, PictureTask, choose_output
from .hub.config import Activation, Config, read_config
from .hub.processors import FILE, read_processor
from .hub.timm import read_timm
from .pictures import open_picture
from .scores import OUTPUTS, Classes

_Size = Count | tuple[Count, Count]
_Positive = Annotated[float, Field(gt=0)]
# A tiny file becomes a full-sized tensor, so the request size limit is no bound here.
_MOST_IMAGES = 256
_LONGEST_ASPECT = 100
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
    softmax: bool | Literal["auto"] = "auto"
    output: str | None = None
    max_pixels: Count = 50_000_000


class ImageClassification(PictureTask):
    inputs = (TensorSpec("image", "BYTES", (-1,)),)
    outputs = OUTPUTS
    parameters = frozenset({"top_k"})
    _keeps_hidden_colours = _is_from_timm = False

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        config = read_config(self.folders)
        options = self._options = self._with_files(config)
        self._input, *others = self.graph_inputs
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
        output = choose_output(self.graph_outputs, options.output, "logits")
        by_flag: dict[object, Activation] = {True: "softmax", False: "none"}
        chosen = options.activation or by_flag.get(options.softmax)
        self._output, self._classes = output.name, Classes(self, output, config, chosen)

    def _with_files(self, config: Config) -> _Options:
        """The settings, laid over what preprocessor_config.json says."""
        own = self._options.model_dump(exclude_unset=True)
        has_geometry = not own.keys().isdisjoint(("resize", "crop"))
        try:
            declared = read_processor(self.folders, config.model_type)
            if not declared:
                declared = read_timm(self.folders)
                self._is_from_timm = bool(declared) and not has_geometry
        except LoadError:
            if has_geometry and not own.keys().isdisjoint(("mean", "std", "scale")):
                return self._options
            raise
        needs_steps = self.is_detected or config.is_for("ForImageClassification")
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

    def pictures_a_run(self, count: int) -> int | None:
        rows = (self._input.shape or (-1,))[0]
        if not 1 <= count <= _MOST_IMAGES or count % max(rows, 1):
            multiple = f", in multiples of {rows}" * (rows > 1)
            raise InvalidRequest(
                f"input 'image': expected 1 to {_MOST_IMAGES} images{multiple}, "
                f"got {count}"
            )
        return rows if rows > 0 else None

    def preprocess(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        whole_number(parameters, "top_k", 1)
        files, first = inputs["image"], whole_number(parameters, FIRST_ROW, 0, least=0)
        self.pictures_a_run(len(files))
        batch = np.empty((len(files), *self._size, len(self._mode)), np.float32)
        for row, data in enumerate(files):
            try:
                picture = self._fit(
                    open_picture(
                        data,
                        self._mode,
                        self._options.max_pixels,
                        self._keeps_hidden_colours,
                    )
                )
            except InvalidRequest as error:
                raise error.within(f"element {first + row} of input 'image'") from None
            batch[row] = np.atleast_3d(np.asarray(picture))
        batch *= self._gain
        batch += self._offset
        ordered = batch if self._channels_last else batch.transpose(0, 3, 1, 2)
        return {self._input.name: np.ascontiguousarray(ordered, self._input.dtype)}

    def _fit(self, picture: Image.Image) -> Image.Image:
        options, (height, width) = self._options, self._size
        resize = options.resize or (min(self._size) if options.crop else self._size)
        if isinstance(resize, int):
            short = min(picture.size)
            if max(picture.size) > short * _LONGEST_ASPECT:
                raise InvalidRequest(
                    f"one side is over {_LONGEST_ASPECT} times the other"
                )
            resize = picture.height * resize // short, picture.width * resize // short
        resized = picture.resize(
            (max(resize[1], width), max(resize[0], height)),
            Image.Resampling[options.resample.upper()],
        )
        # For an odd margin, torchvision rounds where transformers rounds down.
        whole = round if self._is_from_timm else math.floor
        left, top = (
            whole(m / 2) for m in (resized.width - width, resized.height - height)
        )
        return resized.crop((left, top, left + width, top + height))

    def postprocess(
        self, outputs: Tensors, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Tensors:
        rows = len(inputs[self._input.name])
        logits = outputs[self._output].astype(np.float32).reshape(rows, -1)
        top_k = whole_number(parameters, "top_k", self._options.top_k)
        return self._classes.best(logits, top_k)
