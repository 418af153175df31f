"""Finds and reads the JSON files beside a model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ...core.errors import LoadError
from ...core.validation import describe_invalid
from ..files import read_text, refuse_placeholder


class HubFile(BaseModel):
    """The keys of one file that matter to us. Others are kept in `model_extra`."""

    model_config = ConfigDict(
        extra="allow", frozen=True, protected_namespaces=(), allow_inf_nan=False
    )


_File = TypeVar("_File", bound=BaseModel)


def find(folders: Sequence[Path], *names: str) -> Path | None:
    """Returns the nearest file of one of these names.

    A broken link counts, and fails later.
    """
    paths = (folder / name for folder in folders for name in names)
    return next((path for path in paths if path.exists() or path.is_symlink()), None)


def read_json(path: Path) -> Any:
    try:
        refuse_placeholder(path)
        return json.loads(read_text(path))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from None


def parse(kind: type[_File], path: Path | None, values: Any = None) -> _File:
    """A missing file and a `null` mean the default. `values` replace the file's own."""
    if values is None:
        values = read_json(path) if path else {}
    if isinstance(values, dict):
        values = {key: value for key, value in values.items() if value is not None}
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise LoadError(f"{path}: {describe_invalid(error)}") from None
