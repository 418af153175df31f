"""The reading and writing of a request on a route that serves a task."""

from typing import Any

from starlette.types import Receive, Scope, Send

from ...protocols.codec import INLINE_BYTES
from ...protocols.openai.base import OpenAiCodec
from ...serving.admission import Permit, unrouted_admission
from ...serving.handle import ModelHandle
from ..compression import shared_thread
from ..context import ModelDirectory
from .model_names import handle_for
from .request import HttpRequest
from .routes import CODECS


class TaskRequest(HttpRequest[OpenAiCodec[Any]]):
    """A request whose body names the model, unless its path does.

    `find_handle` reads the body before admission.
    """

    _size = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send, action: str) -> None:
        super().__init__(scope, receive, send, CODECS[action])

    async def find_handle(
        self, models: ModelDirectory, name_in_path: str | None
    ) -> ModelHandle:
        with Permit(unrouted_admission()) as permit:
            body = await self.read_body(permit, shared_thread())
            self.codec.content_type = self._headers.get(b"content-type", b"")
            if len(body) <= INLINE_BYTES:
                name = self.codec.open(body)
            else:
                name = await shared_thread().run(self.codec.open, body)
        self._size = len(body)
        self.drop_body()
        return handle_for(models, name_in_path or name, self.codec.tasks)

    async def read(self, handle: ModelHandle, permit: Permit) -> None:
        permit.charge(self._size)
        permit.enter_queue()
