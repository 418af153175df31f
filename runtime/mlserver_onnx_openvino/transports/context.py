"""What the transports need from the server around them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..core.errors import NotFound, Unavailable
from ..serving.handle import ModelHandle
from .auth import ApiKey

# The fast server sets this key of the ASGI scope if `receive` will not have to wait.
HAS_WHOLE_BODY = "openvino.has_whole_body"
# The fast server has this key in each scope. If the application makes it true, the
# request's task is cancelled when its client leaves.
CANCELS = "openvino.cancels_on_disconnect"
# If the application sets this key of the scope, the fast server does not join what has
# arrived of the body. Its events have the list of the pieces under this key instead.
PIECES = "openvino.pieces"
# The CloudEvents headers that are the same in all replies of one model.
EventHeaders = tuple[tuple[bytes, bytes], ...]
# The labels of a finished request are its route (None on gRPC), its HTTP status or gRPC
# code, and the model and version that it reached.
RequestKey = tuple[str | None, int | str, str | None, str | None]
# This stands for the route of a request within a gRPC stream, which is not a call
# itself.
STREAMED = ""


def unknown_model(name: str, version: str | None) -> NotFound:
    return NotFound(f"{model_title(name, version)} not found")


def model_title(name: str, version: str | None) -> str:
    """Names a model as MLServer's own errors do."""
    return f"Model {name:.200}" + (f" with version {version:.200}" if version else "")


class ModelDirectory(Protocol):
    def handle_for(self, name: str, version: str | None) -> ModelHandle | None:
        """Returns the model's handle, or None if MLServer's own route answers for it.

        Raises a `RequestError` if there is no such model, or if it is not ready.
        """

    def names(self) -> list[str]: ...

    def handles(self) -> list[ModelHandle]:
        """Returns the handle of the default version of each of our models."""

    def loading(self) -> dict[str, list[str]]:
        """The aliases of each model that is loading and does not serve yet."""


class DescribedModels(ModelDirectory, Protocol):
    def described(self, name: str, version: str | None) -> ModelHandle:
        """Works like `handle_for`, for routes that only describe one of our models."""

    def all_described(self, name: str, version: str | None) -> list[ModelHandle]:
        """Without a version, this returns all of a model's versions.

        Without a name, all models.
        """


class ServerMetrics(Protocol):
    """MLServer's own metrics, which it cannot keep for requests that bypass it."""

    rest_in_progress: int

    def record(self, key: RequestKey, *seconds: float) -> None: ...


@dataclass
class ServerContext:
    """What both transports share. Only the event loop uses it."""

    models: ModelDirectory
    metrics: ServerMetrics
    # This takes a model's name.
    event_headers: Callable[[str], EventHeaders]
    api_key: ApiKey | None = None
    draining: bool = False

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("the server is shutting down")
