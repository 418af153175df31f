"""A failed load, as an error that MLServer's routes can answer with."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlserver.errors import MLServerError

from ..core.errors import LoadError
from ..core.logs import printable
from ..core.paths import without_paths
from ..core.resources import shortage_in


class LoadFailure(MLServerError):
    """Its message names the model and the cause, so it needs no traceback.

    The message is for callers. The log gets `in_full`, which has the whole paths.
    """

    def __init__(
        self, message: str, status_code: int = 400, folders: Sequence[Path] = ()
    ) -> None:
        super().__init__(printable(without_paths(message, folders)), status_code)
        self.in_full = printable(message)
        # Whether the same files may well load later.
        self.is_transient = shortage_in(message) is not None


@contextlib.contextmanager
def loading(name: str, version: str | None, *folders: Path) -> Iterator[None]:
    """Turns a `LoadError` in the block into a `LoadFailure` that names the model."""
    try:
        yield
    except (LoadError, OSError) as error:
        which = f"model {name!r}" + (f" version {version}" if version else "")
        # The file that a shortage happened to strike at is not at fault.
        unsupported = shortage_in(str(error))
        cause = f"the server has run out of {unsupported}" if unsupported else error
        raise LoadFailure(f"cannot load {which}: {cause}", folders=folders) from None
