"""Finds the model for a task's route by its name or alias, and lists the models."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ...core.errors import InvalidRequest, NotFound, Unavailable
from ...core.tensors import listed
from ...serving.handle import ModelHandle
from ...tasks.registry import TASKS
from ..context import ModelDirectory


def model_entries(models: ModelDirectory) -> list[dict[str, Any]]:
    """Returns the entries of `/v1/models`. `max_model_len` has vLLM's name."""
    handles = {handle.interface.name: handle for handle in models.handles()}
    entries = []
    for name in sorted(models.names()):
        handle = handles.get(name)
        task = handle.interface.info.task if handle else None
        entries.append(
            {
                "id": name,
                "object": "model",
                "created": 0,
                "owned_by": "mlserver",
                "task": task.name if task else None,
                "max_model_len": task.max_length if task else None,
                "aliases": (handle.options.aliases if handle else None) or [],
            }
        )
    return entries


def model_entry(models: ModelDirectory, name: str) -> dict[str, Any] | None:
    """A name beats an alias. The entry has the one that was asked for as its id."""
    entries = model_entries(models)
    named = [entry for entry in entries if entry["id"] == name]
    named += [entry for entry in entries if name in entry["aliases"]]
    return named[0] | {"id": name} if named else None


def _all_names(models: ModelDirectory) -> list[str]:
    aliases = (name for h in models.handles() for name in h.options.aliases or ())
    return sorted({*models.names(), *aliases})


def _find(models: ModelDirectory, requested: str) -> ModelHandle | None:
    """Finds a model by a name or an alias, with or without `:version`.

    A name beats an alias.
    """
    for name, version in ((requested, None), requested.rpartition(":")[::2]):
        with contextlib.suppress(NotFound):
            return models.handle_for(name, version)
        aliases = dict(models.loading())
        for handle in models.handles():
            aliases[handle.interface.name] = handle.options.aliases or []
        owners = [
            owner for owner, model_aliases in aliases.items() if name in model_aliases
        ]
        if name in models.names():
            continue
        if len(owners) > 1:
            raise InvalidRequest(f"{name!r} is an alias of each of {listed(owners)}")
        if owners:
            return models.handle_for(owners[0], version)
    raise NotFound(
        f"model {requested!r:.100} is not served. The models are "
        f"{listed(_all_names(models))}, and `aliases` in a model's parameters.extra "
        "gives it further names"
    )


def _only_model(models: ModelDirectory, tasks: Sequence[str]) -> str:
    """Finds the model for a request that names none, as Cohere's first API allows."""
    names = []
    for handle in models.handles():
        info = handle.interface.info
        # A model whose task failed to load counts too, so that it can say why.
        task = info.task or info.detection
        if task and task.name in tasks:
            names.append(handle.interface.name)
    if not names and (loading := models.loading()):
        raise Unavailable(f"the models {listed(loading)} are not ready yet")
    if len(names) != 1:
        raise NotFound(f"expected as 'model' one for {tasks[0]}, among {listed(names)}")
    return names[0]


def handle_for(
    models: ModelDirectory, requested: str | None, tasks: Sequence[str]
) -> ModelHandle:
    name = requested or _only_model(models, tasks)
    handle = _find(models, name)
    task = handle.interface.info.task if handle else None
    if handle and task and task.name in tasks:
        return handle
    detection = handle.interface.info.detection if handle else None
    # A kind of model that we lack has a name that is no task's.
    if (
        detection
        and detection.problem
        and (detection.name in tasks or detection.name not in TASKS)
    ):
        raise InvalidRequest(detection.problem)
    serves = task.name if task else "no task"
    raise InvalidRequest(f"model {name!r} serves {serves}, not {' or '.join(tasks)}")
