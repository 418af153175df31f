"""The sizes of the KV cache that our attention reads. native/pages.h has its layout."""

PAGE_TOKENS = 16
_HEAD_MULTIPLE = 16
_SCALE_BYTES = 4


def bytes_per_head(head_size: int) -> int:
    """What one token's key and value take, with their scales."""
    width = head_size + -head_size % _HEAD_MULTIPLE
    return 2 * (width + _SCALE_BYTES)
