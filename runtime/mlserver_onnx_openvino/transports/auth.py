"""The API key, which REST and gRPC both ask for as `Authorization: Bearer`."""

import hashlib
import hmac
import re

from ..core.errors import Unauthenticated

# Probes cannot send a key. These tell only whether the server or a model is up.
_OPEN_PATH = re.compile(
    r"/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready"
)
_OPEN_METHOD = re.compile(
    r"/grpc\.health\.v1\.Health/\w+"
    r"|/inference\.GRPCInferenceService/(ServerLive|ServerReady|ModelReady)"
)


class ApiKey:
    """Holds only a digest of the key, so no timing reveals the key or its length."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()

    def check(self, authorization: bytes) -> None:
        """Checks the value of the `Authorization` header. The error never quotes it."""
        scheme, _, token = authorization.strip().partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthenticated("expected an API key, as `Authorization: Bearer KEY`")
        if not hmac.compare_digest(
            hashlib.sha256(token.strip()).digest(), self._digest
        ):
            raise Unauthenticated("the API key is wrong")


def is_open_route(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and bool(_OPEN_PATH.fullmatch(path))


def is_open_method(method: str) -> bool:
    return bool(_OPEN_METHOD.fullmatch(method))
