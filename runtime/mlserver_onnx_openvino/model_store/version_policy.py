"""Which of a model's versions its `versions` setting allows."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from mlserver.settings import ModelParameters

from ..config.settings import Latest, ModelOptions, parse_options
from ..config.settings_files import parameter
from ..core.errors import LoadError
from .entries import Entry


def allowed_versions(entries: list[Entry]) -> tuple[list[Entry], float]:
    """Returns the versions that may be loaded, newest first, and how many of them at
    most.
    """
    if not entries or not entries[0].is_ours:
        return entries, math.inf
    extra = parameter(entries[0].values, "extra") or extra_from_environment()
    config_options = entries[0].config.options if entries[0].config else {}
    try:
        versions = extra.get("versions")
        chosen = {
            "versions": config_options.get("versions") if versions is None else versions
        }
        policy = parse_options(ModelOptions, chosen).versions
    except LoadError:
        return entries, math.inf  # The load of each version reports the bad setting.
    if isinstance(policy, list):
        return [entry for entry in entries if entry.version in policy], math.inf
    return entries, policy.latest if isinstance(policy, Latest) else math.inf


@functools.cache
def extra_from_environment() -> Mapping[str, Any]:
    """Reading it takes over a millisecond, and each poll asks for it for each model."""
    return ModelParameters().extra or {}
