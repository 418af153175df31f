"""Sends a model's requests to whichever process can take them."""

import abc
import contextlib
import time
from collections.abc import AsyncGenerator

from ...core.messages import InferRequest, InferResult
from ..base import Backend
from .client import Interrupted, ModelClient


class ClientBackend(Backend):
    """Sends a request again if its process was ended because of another request."""

    @abc.abstractmethod
    async def route(self, deadline: float) -> tuple[ModelClient, int]:
        """Returns a client, and the model's number in that client's process."""

    async def infer(self, request: InferRequest) -> InferResult:
        while True:
            client, target = await self.route(request.deadline)
            try:
                return await client.infer(request, target)
            except Interrupted:
                if time.monotonic() >= request.deadline:
                    raise

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        has_begun = False
        while True:
            client, target = await self.route(request.deadline)
            try:
                async with contextlib.aclosing(client.stream(request, target)) as parts:
                    async for part in parts:
                        has_begun = True
                        yield part
                return
            except Interrupted:
                if has_begun or time.monotonic() >= request.deadline:
                    raise
