"""Decides what to load and unload for one model. Nothing here has side effects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# None stands for a model without version folders.
Version = str | None


@dataclass(frozen=True)
class Candidate:
    """A version on disk that the model's `versions` setting allows."""

    version: Version
    fingerprint: int
    # False while its files may still be changing, which puts off its load.
    stable: bool = True


@dataclass(frozen=True)
class Desired:
    # Newest first.
    candidates: Sequence[Candidate]
    # How many of them should serve.
    limit: float = math.inf
    # No version of the model is left on disk, whether allowed or not.
    removed: bool = False
    # Loaded versions that must stay for now, even if they are not candidates.
    protected: frozenset[Version] = frozenset()


@dataclass(frozen=True)
class Load:
    version: Version


@dataclass(frozen=True)
class Unload:
    version: Version


def reconcile(
    desired: Desired,
    loaded: Mapping[Version, int | None],
    failed: Mapping[Version, int],
) -> list[Load | Unload]:
    """The next actions towards the desired state. An empty list means it is reached.

    `loaded` and `failed` give the fingerprint with which each version was loaded, or
    failed to load. None is a fingerprint that matches nothing.

    What follows a load depends on whether it works, so a load is always the only
    action. Apply it, record the outcome, and call this again. Unloads come last, so
    a version goes on serving until its successor is ready.
    """
    kept: set[Version] = set()
    for candidate in desired.candidates:
        if len(kept) == desired.limit:
            break
        version = candidate.version
        tried = (loaded.get(version), failed.get(version))
        if candidate.stable and candidate.fingerprint not in tried:
            return [Load(version)]
        if version in loaded:
            kept.add(version)
    if not (kept or desired.removed):
        return []  # Nothing on disk can serve, so what serves now has to stay.
    return [Unload(v) for v in loaded if v not in kept and v not in desired.protected]
