"""The `np_gzip` content type for MLServer. Importing this package registers it."""

from .codec import NumpyGzipCodec, NumpyGzipRequestCodec

__all__ = ["NumpyGzipCodec", "NumpyGzipRequestCodec"]
