"""Who sent a request, as far as its transport can tell."""

import hashlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")
# Behind a proxy, all connections come from one address, and these name the clients.
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Caller(NamedTuple):
    """Holds only digests, so it can be logged and sent to another process."""

    credential: bytes
    # None if the transport does not know it, as with Kafka.
    address: bytes | None

    @classmethod
    def of(cls, headers: Mapping[str, object], host: str | None) -> "Caller":
        """Builds a caller from headers with lower-case names, and a host without a
        port.
        """
        credential = digest(*map(headers.get, _CREDENTIAL_HEADERS))
        if host is None:
            return cls(credential, None)
        return cls(credential, digest(host, *map(headers.get, _PROXY_HEADERS)))


def digest(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()


# A transport sets this before it passes a request on to MLServer's own routes, which
# give a model the request's headers but not its address.
current_caller: ContextVar[Caller | None] = ContextVar("current_caller", default=None)
