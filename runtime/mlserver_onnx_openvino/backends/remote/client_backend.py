"""Sends a model's requests to whichever process can take them."""

import abc
import contextlib
import time
from collections.abc import AsyncGenerator

from ...core.messages import InferRequest, InferResult
from ..base import Backend
from .client import Interrupted, ModelClient


class ClientBackend(Backend):
    """A request that another one has interrupted is sent again."""

    @abc.abstractmethod
    async def route(self, deadline: float) -> tuple[ModelClient, int]:
        """A link, and the model's number at its other end."""

    async def infer(self, request: InferRequest) -> InferResult:
        while True:
            link, target = await self.route(request.deadline)
            try:
                return await link.infer(request, target)
            except Interrupted:
                if time.monotonic() >= request.deadline:
                    raise

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        has_begun = False
        while True:
            link, target = await self.route(request.deadline)
            try:
                async with contextlib.aclosing(link.stream(request, target)) as parts:
                    async for part in parts:
                        has_begun = True
                        yield part
                return
            except Interrupted:
                if has_begun or time.monotonic() >= request.deadline:
                    raise
