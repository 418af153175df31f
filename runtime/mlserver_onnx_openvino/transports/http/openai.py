"""The reading and writing of a request on one of OpenAI's or Cohere's routes."""

from typing import Any

from starlette.types import Receive, Scope, Send

from ...core.errors import InvalidRequest, NotFound, RequestError
from ...core.tensors import listed
from ...protocols.completions import ChatCodec, CompletionsCodec
from ...protocols.openai import EmbeddingsCodec, OpenAiCodec, RerankCodec, error_message
from ...protocols.v2_request import INLINE_BYTES
from ...protocols.v2_rest import dumps
from ...serving.admission import Permit, unrouted_admission
from ...serving.handle import ModelHandle
from ..compression import shared_thread
from ..context import ModelDirectory
from .request import HttpRequest

CODECS: dict[str, type[OpenAiCodec]] = {
    "chat/completions": ChatCodec,
    "completions": CompletionsCodec,
    "embeddings": EmbeddingsCodec,
    "rerank": RerankCodec,
}


class OpenAiRequest(HttpRequest[OpenAiCodec]):
    """Its body names the model, so `find_handle` reads it before it is admitted."""

    _size = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send, action: str) -> None:
        super().__init__(scope, receive, send, CODECS[action])

    async def find_handle(self, models: ModelDirectory) -> ModelHandle:
        with Permit(unrouted_admission()) as permit:
            body = await self.read_body(permit, shared_thread())
            if len(body) <= INLINE_BYTES:
                name = self.codec.open(body)
            else:
                name = await shared_thread().run(self.codec.open, body)
        self._size = len(body)
        self.drop_body()
        return _handle_for(models, name, self.codec.task)

    async def read(self, handle: ModelHandle, permit: Permit) -> None:
        permit.charge(self._size)
        permit.enter_queue()

    def error_body(self, error: RequestError) -> bytes:
        return dumps(error_message(error))


def model_entries(models: ModelDirectory) -> list[dict[str, Any]]:
    """For `/v1/models`."""
    entry = {"object": "model", "created": 0, "owned_by": "mlserver"}
    return [{"id": name, **entry} for name in models.names()]


def _handle_for(models: ModelDirectory, given: str | None, task: str) -> ModelHandle:
    """A name that the server has never known stands for its only model of the task."""
    name, version = given or "", None
    if not models.knows(name) and models.knows(name.rpartition(":")[0]):
        name, _, version = name.rpartition(":")
    if models.knows(name):
        handle = models.handle_for(name, version)
    else:
        found = [
            h
            for h in models.handles()
            if (t := h.interface.info.task) and t.name == task
        ]
        if len(found) != 1:
            names = listed(handle.interface.name for handle in found)
            raise NotFound(
                f"expected a model for {task} among {names}, got {given!r:.100}"
            )
        (handle,) = found
    offered = handle.interface.info.task if handle else None
    if not (handle and offered and offered.name == task):
        serves = offered.name if offered else "no task"
        raise InvalidRequest(f"model {name!r} serves {serves}, not {task}")
    if offered.problem:
        raise InvalidRequest(offered.problem)
    return handle
