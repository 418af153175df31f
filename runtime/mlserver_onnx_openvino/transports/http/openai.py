"""The reading and writing of a request on one of OpenAI's or Cohere's routes."""

import contextlib
from collections.abc import Sequence
from typing import Any

from starlette.types import Receive, Scope, Send

from ...core.errors import InvalidRequest, NotFound, Unavailable
from ...core.tensors import listed
from ...protocols.codec import INLINE_BYTES
from ...protocols.openai.base import OpenAiCodec
from ...serving.admission import Permit, unrouted_admission
from ...serving.handle import ModelHandle
from ..compression import shared_thread
from ..context import ModelDirectory
from .request import HttpRequest
from .routes import CODECS


class OpenAiRequest(HttpRequest[OpenAiCodec[Any]]):
    """A request whose body names the model.

    `find_handle` reads the body before admission.
    """

    _size = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send, action: str) -> None:
        super().__init__(scope, receive, send, CODECS[action])

    async def find_handle(self, models: ModelDirectory) -> ModelHandle:
        with Permit(unrouted_admission()) as permit:
            body = await self.read_body(permit, shared_thread())
            self.codec.content_type = self._headers.get(b"content-type", b"")
            if len(body) <= INLINE_BYTES:
                name = self.codec.open(body)
            else:
                name = await shared_thread().run(self.codec.open, body)
        self._size = len(body)
        self.drop_body()
        return _handle_for(models, name, self.codec.tasks)

    async def read(self, handle: ModelHandle, permit: Permit) -> None:
        permit.charge(self._size)
        permit.enter_queue()


def model_entries(models: ModelDirectory) -> list[dict[str, Any]]:
    """Returns the entries of `/v1/models`."""
    entry = {"object": "model", "created": 0, "owned_by": "mlserver"}
    return [{"id": name, **entry} for name in _all_names(models)]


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


def _handle_for(
    models: ModelDirectory, requested: str | None, tasks: Sequence[str]
) -> ModelHandle:
    name = requested or _only_model(models, tasks)
    handle = _find(models, name)
    task = handle.interface.info.task if handle else None
    if handle and task and task.name in tasks:
        return handle
    detection = handle.interface.info.detection if handle else None
    if detection and detection.problem and detection.name in tasks:
        raise InvalidRequest(detection.problem)
    serves = task.name if task else "no task"
    raise InvalidRequest(f"model {name!r} serves {serves}, not {' or '.join(tasks)}")
