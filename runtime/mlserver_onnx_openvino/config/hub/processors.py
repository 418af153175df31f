"""transformers' `preprocessor_config.json`, as options of the tasks for images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ...core.errors import LoadError
from .folder import HubFile, find, parse

FILE = "preprocessor_config.json"
# A number is the shorter side; a pair is the height and the width.
Size = int | tuple[int, int]
# In the order of Pillow's numbers for them.
RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

_HALVES = ([0.5], [0.5])
_IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_CLIP = ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
# From this size on, ConvNeXt's processor squashes an image instead of cropping it.
_CONVNEXT_SQUASHES_FROM = 384


@dataclass(frozen=True)
class _ProcessorDefaults:
    """A processor's defaults. A bare number in `size` is read like the default is."""

    size: Size
    resample: str
    mean_and_std: tuple[list[float], list[float]] = _HALVES
    # None for a processor that has no such step, whatever the file says.
    crop: int | None = None
    crops_by_default: bool = True


_PROCESSORS = {
    "Beit": _ProcessorDefaults((256, 256), "bicubic", crop=224),
    "Bit": _ProcessorDefaults(224, "bicubic", _CLIP, 224),
    "CLIP": _ProcessorDefaults(224, "bicubic", _CLIP, 224),
    "ConvNext": _ProcessorDefaults(384, "bilinear"),
    "DeiT": _ProcessorDefaults((256, 256), "bicubic", crop=224),
    "EfficientNet": _ProcessorDefaults(
        (346, 346), "nearest", crop=289, crops_by_default=False
    ),
    "Levit": _ProcessorDefaults(224, "bicubic", _IMAGENET, 224),
    "MobileNetV1": _ProcessorDefaults(256, "bilinear", crop=224),
    "MobileNetV2": _ProcessorDefaults(256, "bilinear", crop=224),
    "PoolFormer": _ProcessorDefaults(224, "bicubic", _IMAGENET, 224),
    "Siglip": _ProcessorDefaults((224, 224), "bicubic"),
    "ViT": _ProcessorDefaults((224, 224), "bilinear"),
}
# transformers goes by config.json where the file names no processor.
_BY_MODEL_TYPE = {
    **{name.lower(): name for name in _PROCESSORS},
    **dict.fromkeys(["resnet", "regnet", "cvt", "convnextv2"], "ConvNext"),
    **dict.fromkeys(["swin", "swinv2"], "ViT"),
    **dict.fromkeys(["dinov2", "dinov2_with_registers"], "Bit"),
    "clip_vision_model": "CLIP",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
}
_Count = Annotated[int, Field(ge=1)]
_DeclaredSize = _Count | tuple[_Count, _Count] | dict[str, _Count | None]


class _Processor(HubFile):
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    auto_map: dict[str, Any] = Field(default_factory=dict)
    do_resize: bool = True
    size: _DeclaredSize | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] | None = None
    crop_pct: Annotated[float, Field(gt=0)] | None = None
    do_center_crop: bool | None = None
    crop_size: _DeclaredSize | None = None
    do_rescale: bool = True
    rescale_factor: Annotated[float, Field(gt=0)] = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] | None = None
    image_std: float | list[float] | None = None
    do_pad: bool = False
    use_square_size: bool = False
    # These two are EfficientNet's.
    rescale_offset: bool = False
    include_top: bool = True


class _Detector(_Processor):
    max_size: _Count = 1333
    pad_size: Any = None


def read_processor(folders: Sequence[Path], model_type: str) -> dict[str, Any]:
    """Returns the pipeline's options, or none if there is no such file."""
    if (path := find(folders, FILE)) is None:
        return {}
    file = parse(_Processor, path)
    declared = file.image_processor_type or file.feature_extractor_type
    name = declared.removesuffix("Fast").removesuffix("Pil")
    name = name.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    name = name or _BY_MODEL_TYPE.get(model_type, "")
    if name == "TimmWrapper":
        return {}  # That one goes by config.json.
    try:
        if name not in _PROCESSORS or file.auto_map:
            raise LoadError(f"the processor {declared!r} is not one that we know")
        if file.do_pad or not file.do_resize:
            raise LoadError(
                "a processor that pads, or does not resize, is not supported"
            )
        return _geometry(name, file) | _values(
            _PROCESSORS[name].mean_and_std, file, name
        )
    except LoadError as error:
        raise _unusable(path, error) from None


def read_detector(folders: Sequence[Path]) -> dict[str, Any]:
    """Reads like `read_processor`, for DETR's family.

    `longest` bounds the longer side.
    """
    if (path := find(folders, FILE)) is None:
        return {}
    file = parse(_Detector, path)
    declared = file.image_processor_type or file.feature_extractor_type
    is_realtime = declared.startswith("RTDetr")
    size = file.size or ((640, 640) if is_realtime else 800)
    sides = {k: v for k, v in size.items() if v} if isinstance(size, dict) else {}
    longest = sides.pop("longest_edge", None) or file.max_size
    try:
        if not ("Detr" in declared or "Yolos" in declared) or file.auto_map:
            raise LoadError(f"the processor {declared!r} is not one that we know")
        if file.pad_size or not file.do_resize:
            raise LoadError(
                "a processor that pads, or does not resize, is not supported"
            )
        geometry = {"resize": _size(sides or size, is_square=False), "longest": longest}
    except LoadError as error:
        raise _unusable(path, error) from None
    if is_realtime and "do_normalize" not in file.model_fields_set:
        file = file.model_copy(update={"do_normalize": False})
    resample = RESAMPLINGS[2 if file.resample is None else file.resample]
    return geometry | {"resample": resample} | _values(_IMAGENET, file)


def _unusable(path: Path, error: LoadError) -> LoadError:
    return LoadError(
        f"{path}: {error}. Give the pipeline `resize` or `crop`, and `mean`, "
        "`std` or `scale`, to do without that file"
    )


def _geometry(name: str, file: _Processor) -> dict[str, Any]:
    kind = _PROCESSORS[name]
    crop = None
    size = _size(file.size, isinstance(kind.size, tuple)) if file.size else kind.size
    crops = (
        kind.crops_by_default if file.do_center_crop is None else file.do_center_crop
    )
    if kind.crop and crops:
        crop = _size(file.crop_size or kind.crop, is_square=True)
    if isinstance(size, int) and (file.use_square_size and name == "CLIP"):
        size = (size, size)
    if name == "ConvNext":
        if not isinstance(size, int):
            raise LoadError("expected a shortest_edge as its size")
        if size >= _CONVNEXT_SQUASHES_FROM:
            size = (size, size)
        else:
            crop = (size, size)
            size = int(size / (file.crop_pct or 224 / 256))
    elif name == "Levit" and isinstance(size, int):
        size = int(256 / 224 * size)
    elif name == "PoolFormer":
        sides = (size, size) if isinstance(size, int) else size
        height, width = (int(side / (file.crop_pct or 0.9)) for side in sides)
        size = height if sides[0] == sides[1] else (height, width)
    if crop is None and isinstance(size, int):
        raise LoadError("it leaves each image with a size of its own")
    if crop and (isinstance(crop, int) or np.any(np.less(size, crop))):
        raise LoadError("its crop does not fit in the resized image")
    resample = kind.resample if file.resample is None else RESAMPLINGS[file.resample]
    return {"resize": size, "crop": crop, "resample": resample}


def _size(declared: Any, is_square: bool) -> Size:
    if not isinstance(declared, dict):
        size: Size = (
            (declared, declared)
            if is_square and isinstance(declared, int)
            else declared
        )
        return size
    sides = {key: value for key, value in declared.items() if value is not None}
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    if sides.keys() == {"shortest_edge"}:
        return int(sides["shortest_edge"])
    raise LoadError(
        f"expected a height and a width, or a shortest_edge, got {declared}"
    )


def _values(
    usual: tuple[list[float], list[float]], file: _Processor, name: str = ""
) -> dict[str, Any]:
    mean = np.ravel(usual[0] if file.image_mean is None else file.image_mean)
    std = np.ravel(usual[1] if file.image_std is None else file.image_std)
    divisor = std
    if not file.do_normalize:
        mean = np.zeros(1)
        divisor = np.ones(1)
    if name == "EfficientNet":
        if file.do_rescale and file.rescale_offset:
            mean = mean + 1
        divisor = divisor * std if file.include_top else divisor
    scale = file.rescale_factor if file.do_rescale else 1
    return {"scale": scale, "mean": mean.tolist(), "std": divisor.tolist()}
