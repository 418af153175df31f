"""The base of the tasks that take images, which turns files into a graph's pixels."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ...config.hub.model_config import Config, read_config
from ...config.hub.processors import FILE, read_processor
from ...config.hub.timm import read_timm
from ...config.settings import Count, Options, parse_options
from ...core.errors import InvalidRequest, LoadError
from ...core.messages import InferRequest
from ...core.parameters import Parameters
from ...core.tensors import Array, Tensors, TensorSpec
from ...engine.engine import Engine
from ..base import GraphTask, TaskModel
from ..samples import filled, sample_image

if TYPE_CHECKING:
    from PIL import Image

_Size = Count | tuple[Count, Count]
_Positive = Annotated[float, Field(gt=0)]
# A tiny file becomes a full-sized tensor, so the request size limit is no bound here.
_MAX_IMAGES = 256
_STEPS = {"resize", "crop", "mean", "std", "scale"}
_MASK = "pixel_mask"


class ImageOptions(Options):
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
    max_pixels: Count = 50_000_000


@dataclass
class Images:
    """The files of one run."""

    # This is the row of the first file in its request.
    first: int
    files: Array
    # These are each image's width and height as it is shown. `collate` sets them.
    sizes: list[tuple[int, int]] = field(default_factory=list)


class ImageTask(GraphTask):
    """A task whose items are `Images`. Its settings override the model's files."""

    extra = "image"
    example_file = "image.jpg"
    inputs = (TensorSpec("image", "BYTES", (-1,)),)
    # This is false if each image keeps a size of its own, and so runs alone.
    has_one_size = True
    _keeps_hidden_colours = False
    _is_from_timm = False
    _rows_per_run = 1

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, Any]]]:
        return [(filled(cls.inputs, sample_image() or b""), {})]

    def __init__(self, options: ImageOptions, model: TaskModel) -> None:
        from . import images

        self._images = images
        self.config = read_config(model.folders)
        options = self._with_files(options, model, self.config)
        self.options = options
        specs = model.plan.signature.inputs
        self._masks = [spec for spec in specs[1:] if spec.name == _MASK]
        self._input, *others = (spec for spec in specs if spec not in self._masks)
        shape = list(self._input.shape or ())
        if others or len(shape) != 4:
            raise LoadError(f"{self.name}: expected a graph with one input of rank 4")
        self._channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        channels = shape.pop(3 if self._channels_last else 1)
        if channels not in (1, 3, -1):
            raise LoadError(f"{self.name}: expected 1 or 3 channels, got {channels}")
        self._mode = "L" if channels == 1 else "RGB"
        self.graph_size = shape[1], shape[2]
        self.size = self._final_size(self.graph_size)
        mean = self._per_channel("mean", 0)
        std = self._per_channel("std", 1)
        # Means and deviations up to 1 are those of pixels in 0..1.
        is_normalised = options.mean is not None or options.std is not None
        in_unit_range = is_normalised and max(*mean, *std) <= 1
        scale = options.scale or (1 / 255 if in_unit_range else 1)
        self._gain = np.float32(scale) / std
        self._offset = -mean / std
        changes_pixels = np.any(self._gain != 1) or np.any(self._offset)
        if self._input.dtype.kind != "f" and changes_pixels:
            raise LoadError(
                f"{self.name}: the graph takes integers; remove scale, mean and std"
            )

    def declared_steps(self, model: TaskModel) -> dict[str, Any]:
        """Returns the options that preprocessor_config.json stands for."""
        return read_processor(model.folders, self.config.model_type)

    def _with_files(
        self, options: ImageOptions, model: TaskModel, config: Config
    ) -> ImageOptions:
        """Returns the options of preprocessor_config.json, with the settings on top."""
        settings = options.model_dump(exclude_unset=True)
        has_geometry = not settings.keys().isdisjoint(("resize", "crop"))
        try:
            declared = self.declared_steps(model)
            if not declared:
                declared = read_timm(model.folders)
                self._is_from_timm = bool(declared) and not has_geometry
        except LoadError:
            if has_geometry and not settings.keys().isdisjoint(
                ("mean", "std", "scale")
            ):
                return options
            raise
        needs_steps = model.is_detected or config.is_for("ForImageClassification")
        if needs_steps and not (declared or settings.keys() & _STEPS):
            raise LoadError(
                f"no file says how to scale its pixels. Add the original model's {FILE}"
                f', or set "pipeline": {{"type": "{self.name}"}} in '
                "parameters.extra, with its `mean`, `std` or `scale`"
            )
        # transformers shows whatever colour a transparent pixel holds.
        self._keeps_hidden_colours = bool(declared) and not has_geometry
        if has_geometry:  # The two only make sense together.
            declared |= {"resize": None, "crop": None}
        if np.max(np.append(settings.get("mean", 0), settings.get("std", 0))) > 1:
            declared.pop("scale", None)  # These are for pixels in 0..255.
        return parse_options(type(options), declared | settings, FILE)

    def _final_size(self, graph_size: tuple[int, int]) -> tuple[int, int]:
        options = self.options
        setting = options.crop or options.resize
        size = (setting, setting) if isinstance(setting, int) else setting
        if -1 not in graph_size and (
            not size or (not options.crop and isinstance(setting, int))
        ):
            return graph_size
        if size is None:
            raise LoadError(
                f"{self.name}: the graph takes any size; set resize or crop"
            )
        if any(
            fixed not in (-1, chosen)
            for fixed, chosen in zip(graph_size, size, strict=True)
        ):
            raise LoadError(
                f"{self.name}: the graph takes {list(graph_size)}, not {list(size)}"
            )
        return size

    def _per_channel(self, key: str, default: float) -> Array:
        setting = getattr(self.options, key)
        values = np.array(default if setting is None else setting, np.float32).ravel()
        if len(values) not in (1, len(self._mode)):
            raise LoadError(
                f"pipeline.{key}: expected {len(self._mode)} value(s), "
                f"got {len(values)}"
            )
        return values

    def prepare(self, engine: Engine) -> None:
        if not self.has_one_size:
            return
        if engine.max_batch_size:
            self._rows_per_run = engine.max_batch_size
            return
        ((sample, _),) = ImageTask.sample_requests()
        # The settings may allow fewer pixels than the sample has.
        with contextlib.suppress(InvalidRequest):
            inputs = self.collate([Images(0, sample["image"])])
            self.shared_rows = engine.rows_worth_sharing(inputs)

    def is_quick(self, request: InferRequest) -> bool:
        return True

    def preprocess(self, request: InferRequest, parameters: Parameters) -> list[Images]:
        """Groups the files.

        They become megabytes of pixels, so `collate` decodes them.
        """
        files = request.inputs["image"]
        rows = (self._input.shape or (-1,))[0]
        count = len(files)
        if not 1 <= count <= _MAX_IMAGES or count % max(rows, 1):
            multiple = f", in multiples of {rows}" if rows > 1 else ""
            raise InvalidRequest(
                f"input 'image': expected 1 to {_MAX_IMAGES} images{multiple}, "
                f"got {count}"
            )
        each = rows if rows > 0 else self._rows_per_run
        return [Images(at, files[at : at + each]) for at in range(0, count, each)]

    def fitted(self, image: "Image.Image") -> "Image.Image":
        """Returns the image at the size that the graph takes."""
        options = self.options
        resize = options.resize or (min(self.size) if options.crop else self.size)
        return self._images.resize_and_crop(
            image, resize, self.size, options.resample, self._is_from_timm
        )

    def collate(self, items: Sequence[Images]) -> Tensors:
        (item,) = items
        rows = []
        for row, data in enumerate(item.files, item.first):
            try:
                image = self._images.open_image(
                    data,
                    self._mode,
                    self.options.max_pixels,
                    self._keeps_hidden_colours,
                )
                item.sizes.append(image.size)
                rows.append(np.atleast_3d(np.asarray(self.fitted(image))))
            except InvalidRequest as error:
                raise error.within(f"element {row} of input 'image'") from None
        batch = np.array(rows, np.float32)
        batch *= self._gain
        batch += self._offset
        ordered = batch if self._channels_last else batch.transpose(0, 3, 1, 2)
        tensors = {self._input.name: np.ascontiguousarray(ordered, self._input.dtype)}
        for mask in self._masks:
            # No pixel is padding. Some exports fix the mask at a size of its own.
            pairs = zip(mask.shape or (-1,) * 3, batch.shape, strict=False)
            tensors[_MASK] = np.ones(
                [n if n > 0 else actual for n, actual in pairs], mask.dtype
            )
        return tensors
