"""`genai_config.json`, which onnxruntime-genai's builder writes in place of others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from .folder import HubFile, find, parse

FILE = "genai_config.json"


class _Model(HubFile):
    decoder: dict[str, Any] = Field(default_factory=dict)


class _File(HubFile):
    model: _Model = _Model()
    search: dict[str, Any] = Field(default_factory=dict)


def read_genai(folders: Sequence[Path]) -> tuple[Path | None, dict[str, Any]]:
    """Returns the file, and its values under transformers' names."""
    path = find(folders, FILE)
    file = parse(_File, path)
    # Its `max_length` is only the context again.
    search = {key: value for key, value in file.search.items() if key != "max_length"}
    renamed = {"head_dim": file.model.decoder.get("head_size")}
    return path, {**(file.model.model_extra or {}), **renamed, **search}
