"""An image file as the pixels that a viewer would show."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from np_gzip_core.errors import FormatError
from np_gzip_core.streams import from_base64

from ..core.errors import InvalidRequest
from ..core.images import IMAGE_FORMATS, is_image_file


def open_picture(data: bytes, mode: str, max_pixels: int) -> Image.Image:
    """`data` is the file, its base64, or a data URL. `mode` is "L" or "RGB"."""
    try:
        image: Image.Image = Image.open(
            io.BytesIO(_file_bytes(data)), formats=IMAGE_FORMATS
        )
        if image.width * image.height > max_pixels:
            raise InvalidRequest(
                f"{image.width}x{image.height} is over the limit of {max_pixels} "
                "pixels (the pipeline's max_pixels)"
            )
        image.load()
        return _flatten(ImageOps.exif_transpose(image)).convert(mode)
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


def _file_bytes(data: bytes) -> bytes:
    if is_image_file(data):
        return data
    if data.startswith(b"data:"):
        data = data.partition(b",")[2]
    return from_base64(data)


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white instead of scaling it.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    # `convert` would show whatever colour the transparent pixels happen to hold.
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA"))
