"""The messages between the main process and another front end."""

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..backends.configured import ConfiguredBackend
from ..config.settings import ModelOptions
from ..core.errors import RequestError
from ..protocols.interface import ModelInterface
from ..serving.admission import Usage
from ..serving.metrics import MetricsDelta
from ..serving.shared_counters import SharedCounter
from ..transports.context import EventHeaders, RequestKey
from ..transports.tls import Certificate


class Port(enum.IntEnum):
    """The tag of a client's socket. Higher tags are for connections to models."""

    REST = 0
    GRPC = 1


@dataclass(frozen=True)
class FrontEndSettings:
    """MLServer's settings, as far as a front end needs them."""

    root_path: str
    access_log: bool
    # The access log trusts these proxies to name a client's address.
    trusted_proxies: Any
    compress_replies: bool
    # The arguments of Starlette's `CORSMiddleware`.
    cors: Mapping[str, Any] | None
    max_message_bytes: int | None
    certificate: Certificate | None


class BackendRoute(enum.Enum):
    """Where a front end runs a model's requests."""

    # The front end runs them on its own copy of the model.
    COPY = enum.auto()
    # The front end sends them to the model's process.
    DIRECT = enum.auto()
    MAIN_PROCESS = enum.auto()


@dataclass(frozen=True)
class ModelDescriptor:
    """Describes a loaded version, so that a front end can make a handle for it."""

    # This is unique, even between two loads of one version.
    number: int
    interface: ModelInterface
    options: ModelOptions
    route: BackendRoute
    # This wraps a placeholder backend that only has the model's `info`.
    configured: ConfiguredBackend | None
    event_headers: EventHeaders
    usage: Usage
    queued_at_copies: SharedCounter


@dataclass(frozen=True)
class Routes:
    """The answers of the main process's `ModelDirectory`."""

    # The routes are current while the counter of changes has this value.
    changes: int
    # For a name and a version, this has the model's number, or None for another
    # runtime's model.
    models: dict[tuple[str, str | None], int | RequestError | None]
    names: list[str]
    # These are the OpenAI routes at which some model has a custom route of its own.
    taken: frozenset[str]
    loading: dict[str, list[str]]


@dataclass(frozen=True)
class Report:
    """What a front end has recorded since its last report."""

    # The key is the model's number.
    versions: dict[int, MetricsDelta]
    unrouted_refusals: Counter[str]
    # The duration of each request, for MLServer's own metrics.
    requests: dict[RequestKey, list[float]]
