"""What the supervisor and a further front end tell each other."""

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
from ..serving.metrics import Increase
from ..serving.tallies import Tally
from ..transports.context import EventHeaders, RequestKey
from ..transports.tls import Certificate


class Port(enum.IntEnum):
    """The tag of a client's socket. Higher tags are those of links to models."""

    REST = 0
    GRPC = 1


@dataclass(frozen=True)
class Setup:
    """MLServer's settings, as far as a front end needs them."""

    root_path: str
    access_log: bool
    # The proxies whose word for a client's address is taken, in the access log.
    trusted_proxies: Any
    compress_replies: bool
    # The arguments of Starlette's `CORSMiddleware`.
    cors: Mapping[str, Any] | None
    max_message_bytes: int | None
    certificate: Certificate | None


class Way(enum.Enum):
    """How a front end has a model's requests run."""

    # On its own copy of the model.
    COPY = enum.auto()
    # In the model's process.
    DIRECT = enum.auto()
    SUPERVISOR = enum.auto()


@dataclass(frozen=True)
class Offer:
    """A loaded version, of which a front end makes a handle of its own."""

    # No two have the same, not even two loads of one version.
    number: int
    interface: ModelInterface
    options: ModelOptions
    way: Way
    # Around a backend that only has the model's `info`.
    configured: ConfiguredBackend | None
    event_headers: EventHeaders
    usage: Usage
    queued_at_copies: Tally


@dataclass(frozen=True)
class Routes:
    """What the supervisor's `ModelDirectory` answers."""

    # They hold while `Fixed.CHANGES` has this value.
    changes: int
    # By name and version: an offer's number, or None for another runtime's model.
    found: dict[tuple[str, str | None], int | RequestError | None]
    names: list[str]
    # Those of OpenAI's routes that some model has a route of its own at.
    taken: frozenset[str]
    loading: dict[str, list[str]]


@dataclass(frozen=True)
class Report:
    """What a front end has recorded since its last report."""

    # By an offer's number.
    versions: dict[int, Increase]
    unrouted_refusals: Counter[str]
    # The seconds of each, for MLServer's own metrics.
    requests: dict[RequestKey, list[float]]
