"""Decodes an image file to the pixels that a viewer would show."""

import io
import math

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from np_gzip_core.errors import FormatError

from ...core.errors import InvalidRequest
from .media import IMAGE_FORMATS, file_bytes

_MAX_ASPECT_RATIO = 100
# A scan may take only a few bytes, and is a pass over all pixels. Encoders write about
# ten. Browsers have this limit too.
_MAX_SCANS = 100
_START_OF_SCAN = b"\xff\xda"
# By the value of EXIF's Orientation.
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(
    data: bytes, mode: str, max_pixels: int, drops_alpha: bool
) -> Image.Image:
    """Decodes a file, its base64 or a data URL. `mode` is "L" or "RGB"."""
    try:
        data = file_bytes(data)
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        if image.info.get("progressive") and data.count(_START_OF_SCAN) > _MAX_SCANS:
            raise InvalidRequest(f"the JPEG has over {_MAX_SCANS} progressive scans")
        if image.width * image.height > max_pixels:
            raise InvalidRequest(
                f"{image.width}x{image.height} is over the limit of {max_pixels} "
                "pixels (the pipeline's max_pixels)"
            )
        image.load()
        return _flatten(_upright(image), drops_alpha).convert(mode)
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(
            f"over the limit of {max_pixels} pixels (the pipeline's max_pixels)"
        ) from None
    except (UnidentifiedImageError, FormatError):
        raise InvalidRequest(
            "expected a JPEG, PNG or WebP file, as bytes or base64"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InvalidRequest("the image is broken", f"because of: {error}") from None


def resize_within(
    image: Image.Image, short: int, longest: int, multiple: int, resample: str
) -> Image.Image:
    """Resizes as DETR does: the shorter side becomes `short`, if the other fits."""
    _refuse_strip(image)
    shorter, longer = sorted(image.size)
    exact = longest * shorter / longer if longer / shorter * short > longest else short
    sides = (
        (shorter, longer)
        if shorter == round(exact)
        else (round(exact), int(exact * longer / shorter))
    )
    width, height = (max(side - side % multiple, multiple) for side in sides)
    size = (width, height) if image.width < image.height else (height, width)
    return image.resize(size, Image.Resampling[resample.upper()])


def _refuse_strip(image: Image.Image) -> None:
    if max(image.size) > min(image.size) * _MAX_ASPECT_RATIO:
        raise InvalidRequest(f"one side is over {_MAX_ASPECT_RATIO} times the other")


def resize_and_crop(
    image: Image.Image,
    resize: int | tuple[int, int],
    size: tuple[int, int],
    resample: str,
    rounds_margin: bool,
) -> Image.Image:
    """A number as `resize` is the shorter side. Pairs are a height and a width."""
    height, width = size
    if isinstance(resize, int):
        short = min(image.size)
        _refuse_strip(image)
        resize = image.height * resize // short, image.width * resize // short
    resized = image.resize(
        (max(resize[1], width), max(resize[0], height)),
        Image.Resampling[resample.upper()],
    )
    # For an odd margin, torchvision rounds where transformers rounds down.
    whole = round if rounds_margin else math.floor
    left, top = (whole(m / 2) for m in (resized.width - width, resized.height - height))
    return resized.crop((left, top, left + width, top + height))


def _upright(image: Image.Image) -> Image.Image:
    """Applies EXIF's orientation. Pillow's own function fails on mistyped tags."""
    turn = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _flatten(image: Image.Image, drops_alpha: bool) -> Image.Image:
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white instead of scaling it.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if drops_alpha or not image.has_transparency_data:
        return image
    # `convert` would show whatever colour the transparent pixels happen to hold.
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA"))
