"""timm's `config.json`, which has the preprocessing, as `image_classification`'s."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, model_validator

from ...core.errors import LoadError
from .folder import HubFile, find, parse


class _TimmConfig(HubFile):
    """The defaults are timm's own. Optimum's export has the keys at the top level."""

    mean: list[float] | None = None
    std: list[float] | None = None
    input_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 224, 224)
    crop_pct: Annotated[float, Field(ge=0.01)] = 0.875
    crop_mode: str = "center"
    interpolation: Literal[
        "nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"
    ] = "bicubic"

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, values: Any) -> Any:
        section = values.get("pretrained_cfg") if isinstance(values, dict) else None
        if isinstance(section, dict):
            return {key: value for key, value in section.items() if value is not None}
        return values


def read_timm(folders: Sequence[Path]) -> dict[str, Any]:
    """Returns the pipeline's options, if the file says how to scale pixels."""
    path = find(folders, "config.json")
    file = parse(_TimmConfig, path)
    if file.mean is None or file.std is None:
        return {}
    _, height, width = file.input_size
    scaled = tuple(math.floor(side / file.crop_pct) for side in (height, width))
    keeps_aspect = file.crop_mode == "center" and height == width
    if file.crop_pct > 1 or not (keeps_aspect or file.crop_mode == "squash"):
        raise LoadError(
            f"{path}: crop_mode {file.crop_mode!r} with input_size {file.input_size} "
            f"and crop_pct {file.crop_pct} is not supported. Give the pipeline "
            "`resize` or `crop`, and `mean`, `std` or `scale`, to do without that file"
        )
    return {
        "resize": scaled[0] if keeps_aspect else scaled,
        "crop": (height, width),
        "resample": file.interpolation,
        "scale": 1 / 255,
        "mean": file.mean,
        "std": file.std,
    }
