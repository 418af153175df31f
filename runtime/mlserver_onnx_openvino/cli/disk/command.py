"""Prints what is kept on disk, and removes what is kept for a model."""

import json
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import LoadError
from ...core.logs import printable
from ...core.paths import real
from ...core.progress import readable_size
from .inventory import Item, inventory

_DOWNLOADS = "Downloads stay in Hugging Face's own cache: see `hf cache --help`."


def list_items(as_json: bool) -> str:
    items = inventory()
    if as_json:
        rows = [{"model": i.model, "kind": i.kind, "bytes": i.size} for i in items]
        return json.dumps(rows, indent=2)
    table = [("Model", "Kept as", "Size")]
    table += ((printable(i.model), i.kind, readable_size(i.size)) for i in items)
    table.append(("Total", "", readable_size(sum(item.size for item in items))))
    model_width = max(len(row[0]) for row in table)
    kind_width = max(len(row[1]) for row in table)
    lines = [
        f"{model:<{model_width}}  {kind:<{kind_width}}  {size:>8}"
        for model, kind, size in table
    ]
    return "\n".join([*lines, "", _DOWNLOADS])


def remove_models(names: Sequence[str]) -> str:
    """Removes nothing unless all the names are known."""
    items = inventory()
    for name in names:
        if not any(_is_of(item, name) for item in items):
            raise LoadError(
                f"we keep nothing of {name!r}. `mlserver-onnx-openvino list` shows the "
                "names"
            )
    chosen = [item for item in items if any(_is_of(item, name) for name in names)]
    try:
        for item in chosen:
            item.remove()
    except OSError as error:
        raise LoadError(f"cannot remove {error.filename}: {error.strerror}") from None
    return f"Removed {readable_size(sum(item.size for item in chosen))}. {_DOWNLOADS}"


def _is_of(item: Item, name: str) -> bool:
    """A local folder also stands for the versions within it."""
    model = Path(item.model)
    is_inside = model.is_absolute() and real(model).is_relative_to(real(Path(name)))
    return item.model == name or is_inside
