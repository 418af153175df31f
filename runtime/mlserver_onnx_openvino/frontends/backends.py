"""The backends through which a front end has a model's requests run."""

import asyncio
import contextvars
import socket
from collections.abc import Awaitable, Callable

from ..backends.opening import open_here
from ..backends.remote.client import ModelClient
from ..backends.remote.client_backend import ClientBackend
from ..backends.spec import InProcessBackend, ModelSpec
from ..config.model_info import ModelInfo
from ..core.errors import LoadError, RequestError
from ..core.logs import logger, printable
from ..core.messages import InferRequest, InferResult, Statistics
from ..ipc.peer import Peer

# These are the limit on a front end's model copies together, and estimates for one
# copy.
_BYTES_OF_COPIES = 30 << 20
_BYTES_PER_COPY = 2 << 20
_BYTES_PER_WEIGHT_BYTE = 3
# A request that would take longer goes to the main process, which has more instances.
_BRIEF_SECONDS = 0.05
_RETRY_SECONDS = 1

# This silences the log while a copy opens, as the main process has logged it all
# already.
is_copying = contextvars.ContextVar("is_copying", default=False)


class Connections:
    """What a front end's backends share."""

    def __init__(
        self,
        main_process: Peer,
        client: ModelClient,
        take_socket: Callable[[int], socket.socket],
    ) -> None:
        self.main_process = main_process
        self.client = client
        self.take_socket = take_socket
        self.room_for_copies = _BYTES_OF_COPIES


class MainProcessBackend(ClientBackend):
    """Has the main process run each request. The two subclasses fall back on that."""

    def __init__(self, number: int, info: ModelInfo, connections: Connections) -> None:
        self._number = number
        self.info = info
        self._connections = connections
        self._task: asyncio.Task[None] | None = None

    async def route(self, deadline: float) -> tuple[ModelClient, int]:
        return self._connections.client, self._number

    def statistics(self) -> Statistics:
        return Statistics()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])


class DirectBackend(MainProcessBackend):
    """Sends requests straight to the model's process, while that is up."""

    def __init__(self, number: int, info: ModelInfo, connections: Connections) -> None:
        super().__init__(number, info, connections)
        self._client: ModelClient | None = None
        self._task = asyncio.create_task(self._stay_connected())

    async def route(self, deadline: float) -> tuple[ModelClient, int]:
        if self._client and not self._client.closed.is_set():
            return self._client, 0
        return await super().route(deadline)

    async def _stay_connected(self) -> None:
        main_process = self._connections.main_process
        while True:
            client = ModelClient()
            cause = "the model was unloaded"
            try:
                tag = await main_process.call("connect", self._number)
                end = self._connections.take_socket(tag)
                await client.join(end, self.info.max_batch_size)
                self._client = client
                cause, client.blame = await main_process.call("await_loss", tag)
            except (RequestError, LookupError):
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                client.fail(cause)


class CopyBackend(MainProcessBackend):
    """Opens a copy of the model at its first request, if there is room for one."""

    _copy: InProcessBackend | None = None
    _reason: str | None = None
    _size = 0

    def infer(self, request: InferRequest) -> Awaitable[InferResult]:  # type: ignore[override]
        if self._copy:
            size = 0
            for array in request.inputs.values():
                size += array.nbytes
            if size * self._seconds_per_byte <= _BRIEF_SECONDS:
                return self._copy.infer(request)
        elif not self._task:
            self._task = asyncio.create_task(
                self._open(), context=contextvars.Context()
            )
        return super().infer(request)

    def fall_back(self, reason: str) -> None:
        self._reason = reason
        if self._copy:
            token = is_copying.set(True)
            self._copy.fall_back(reason)
            is_copying.reset(token)

    def statistics(self) -> Statistics:
        return self._copy.statistics() if self._copy else Statistics()

    async def close(self) -> None:
        await super().close()
        if self._copy:
            await self._copy.close()
        self._connections.room_for_copies += self._size

    async def _open(self) -> None:
        shared = self._connections
        try:
            spec: ModelSpec = await shared.main_process.call("spec_of", self._number)
            plan = spec.verification.plan
            size = _BYTES_PER_COPY + _BYTES_PER_WEIGHT_BYTE * plan.weight_bytes
            if size > shared.room_for_copies:
                return
            self._size = size
            self._seconds_per_byte = plan.seconds_per_byte
            shared.room_for_copies -= size
            is_copying.set(True)
            self._copy = await open_here(spec)
        except (LoadError, RequestError) as error:
            is_copying.set(False)
            logger.warning(
                "a front end has no copy of a model: %s", printable(str(error))
            )
        if self._reason:
            self.fall_back(self._reason)
