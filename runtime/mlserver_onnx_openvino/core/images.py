"""The image formats that requests may carry, and how to tell them from other bytes."""

# By Pillow's name for each format: the bytes that its files start with.
_SIGNATURES = {"JPEG": b"\xff\xd8", "PNG": b"\x89PNG", "WEBP": b"RIFF"}
_PREFIXES = tuple(_SIGNATURES.values())

IMAGE_FORMATS = tuple(_SIGNATURES)


def is_image_file(data: bytes) -> bool:
    return data.startswith(_PREFIXES)
