"""Decides what to load and unload for one model. Nothing here has side effects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..config.versions import version_key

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
    # The candidates are sorted newest first.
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


@dataclass(frozen=True)
class Cancel:
    version: Version


def reconcile(
    desired: Desired,
    loaded: Mapping[Version, int | None],
    failed: Mapping[Version, int],
    loading: Mapping[Version, int],
) -> list[Load | Unload | Cancel]:
    """Returns the next actions towards the desired state.

    The mappings give the fingerprint with which each version was loaded, failed to
    load, or is loading. None is a fingerprint that matches nothing. Apply the actions,
    and call this again whenever a load ends. A `Load` replaces any load of that version
    which is under way.
    """
    actions: list[Load | Unload | Cancel] = []
    # Both are newest first.
    kept: list[Version] = []
    awaited: list[Version] = []
    for candidate in desired.candidates:
        if len(kept) == desired.limit:
            break
        version = candidate.version
        fingerprint = candidate.fingerprint
        # An older version that finished first would answer in place of the newest.
        may_start = not awaited or (kept and len({*kept, *awaited}) < desired.limit)
        is_new = fingerprint not in (loaded.get(version), failed.get(version))
        if version in loading and (
            loading[version] == fingerprint or not candidate.stable
        ):
            awaited.append(version)
        elif candidate.stable and is_new and may_start:
            actions.append(Load(version))
            awaited.append(version)
        if version in loaded:
            kept.append(version)
    staying = {*kept, *desired.protected}
    actions += [Cancel(v) for v in loading if v not in {*awaited, *desired.protected}]
    # If nothing on disk can serve, what serves now has to stay. And the version that
    # answers by default goes on doing so until its successor is ready.
    if kept or desired.removed:
        actions += [
            Unload(version)
            for version in loaded
            if version not in staying
            and not (awaited and version_key(version) > version_key(kept[0]))
        ]
    return actions
