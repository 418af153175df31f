"""A failed load, as an error that MLServer's routes can answer with."""

import contextlib
from collections.abc import Iterator

from mlserver.errors import MLServerError

from ..core.errors import LoadError
from ..core.logs import printable


class LoadFailure(MLServerError):
    """Its message names the model and the cause, so it needs no traceback."""


@contextlib.contextmanager
def loading(name: str, version: str | None) -> Iterator[None]:
    """Turns a `LoadError` in the block into a `LoadFailure` that names the model."""
    try:
        yield
    except LoadError as error:
        which = f"model {name!r}" + (f" version {version}" if version else "")
        raise LoadFailure(printable(f"cannot load {which}: {error}")) from None
