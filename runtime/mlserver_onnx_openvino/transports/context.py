"""What the transports need from the server around them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..core.errors import NotFound, Unavailable
from ..serving.handle import ModelHandle
from .auth import ApiKey

# A key of the ASGI scope. The fast server sets it if `receive` will not have to wait.
HAS_WHOLE_BODY = "openvino.has_whole_body"
# The fast server has this key in each scope. If the application makes it true, the
# request's task is cancelled when its client leaves.
CANCELS = "openvino.cancels_on_disconnect"
# The CloudEvents headers that are the same in all replies of one model.
EventHeaders = tuple[tuple[bytes, bytes], ...]
# The labels of a finished request: its route, or None on gRPC; its HTTP status or the
# name of its gRPC code; and the model and version that it asked for, if it reached one.
RequestKey = tuple[str | None, int | str, str | None, str | None]
# The route of a request within a gRPC stream, which is no call of its own.
STREAMED = ""


def unknown_model(name: str, version: str | None) -> NotFound:
    return NotFound(f"{model_title(name, version)} not found")


def model_title(name: str, version: str | None) -> str:
    """As in MLServer's own errors."""
    return f"Model {name:.200}" + (f" with version {version:.200}" if version else "")


class ModelDirectory(Protocol):
    def handle_for(self, name: str, version: str | None) -> ModelHandle | None:
        """None means that MLServer's own route answers for this model.

        Raises a `RequestError` if there is no such model, or if it is not ready.
        """

    def names(self) -> list[str]: ...

    def handles(self) -> list[ModelHandle]:
        """That of the default version of each of our models."""

    def loading(self) -> dict[str, list[str]]:
        """The aliases of each model that is loading and does not serve yet."""


class DescribedModels(ModelDirectory, Protocol):
    def described(self, name: str, version: str | None) -> ModelHandle:
        """As `handle_for`, for the routes that only describe one of our models."""

    def all_described(self, name: str, version: str | None) -> list[ModelHandle]:
        """No version stands for all of a model's, and no name for all models."""


class ServerMetrics(Protocol):
    """MLServer's own metrics, which it cannot keep for requests that bypass it."""

    rest_in_progress: int

    def record(self, key: RequestKey, *seconds: float) -> None: ...


@dataclass
class ServerContext:
    """Shared by both transports, and used only on the event loop."""

    models: ModelDirectory
    metrics: ServerMetrics
    # By a model's name.
    event_headers: Callable[[str], EventHeaders]
    api_key: ApiKey | None = None
    draining: bool = False

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("the server is shutting down")
