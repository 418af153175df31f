"""The interface between a model's handle and whatever runs the model."""

import abc
from collections.abc import AsyncGenerator, Awaitable

from ..config.model_info import ModelInfo
from ..core.messages import InferRequest, InferResult, Statistics


class Backend(abc.ABC):
    """Runs requests on a loaded model, in this process or in others.

    Its methods are called on the event loop. Cancelling one withdraws the request, if
    its run has not started, and ends a generation after its current step.
    """

    info: ModelInfo

    def problem(self) -> str | None:
        """Why the model is not ready, or None if it is."""
        return None

    def fall_back(self, reason: str) -> None:  # noqa: B027 (most have nothing to do)
        """A request, perhaps in another process, has shown OpenVINO to be wrong."""

    @abc.abstractmethod
    def statistics(self) -> Statistics:
        """This one may be called from any thread."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    @abc.abstractmethod
    def infer(self, request: InferRequest) -> Awaitable[InferResult]: ...

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        """The result in parts, as they are made. A single run is a single part."""
        yield await self.infer(request)
