"""Finds the keys of a model-settings.json that MLServer would ignore by mistake."""

import difflib
from pathlib import Path

from mlserver.settings import ModelParameters, ModelSettings

from ..config.settings import ModelOptions
from ..config.settings_files import Values
from ..core.errors import LoadError
from ..tasks.registry import TASKS

# The keys that each object takes, by its path in the file.
_KEYS: dict[str, set[str]] = {
    # The field of `implementation` has an underscore after its name.
    "": {name.rstrip("_") for name in ModelSettings.model_fields},
    "parameters.": set(ModelParameters.model_fields),
    "parameters.extra.": set(ModelOptions.model_fields),
    "parameters.extra.pipeline.": {
        key for task in TASKS.values() for key in task.options_type.model_fields
    },
}
# How alike a key must be to one of those, from 0 to 1, to count as a misspelling.
_SIMILARITY = 0.75


def refuse_misplaced_keys(values: Values, path: Path) -> None:
    """Refuses a misspelt or misplaced key.

    One that resembles no setting is left alone.
    """
    for place, holder in (
        ("", values),
        ("parameters.", values.get("parameters") or {}),
    ):
        for key in holder:
            if key not in _KEYS[place] and (meant := _nearest(key)):
                raise LoadError(
                    f"{path}: {place + key!r:.80} would be ignored. Did you mean "
                    f"{meant!r}?"
                )


def _nearest(key: str) -> str | None:
    paths: dict[str, str] = {}
    for place, keys in reversed(_KEYS.items()):
        paths |= {name: place + name for name in keys}
    # A path with dots may have been written as one key.
    name = key.rpartition(".")[2][:80].lower()
    matches = difflib.get_close_matches(name, paths, 1, _SIMILARITY)
    return paths[matches[0]] if matches else None
