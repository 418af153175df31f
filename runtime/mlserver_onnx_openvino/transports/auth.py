"""The API key, which REST and gRPC both ask for as `Authorization: Bearer`."""

import hashlib
import hmac
import re

from ..core.errors import Unauthenticated

# Probes cannot send a key. These tell only whether the server or a model is up.
_OPEN_PATH = re.compile(
    r"/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready"
)
# A browser cannot send one for a page either. These hold nothing of any model. They
# are closed if a model's custom handler has the path.
_OPEN_PAGE = re.compile(r"/|/health|/docs(/[\w.-]+)?")
_OPEN_METHOD = re.compile(
    r"/grpc\.health\.v1\.Health/\w+"
    r"|/inference\.GRPCInferenceService/(ServerLive|ServerReady|ModelReady)"
)


class ApiKey:
    """Holds only a digest of the key, so no timing reveals the key or its length."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()

    def check(self, authorization: bytes, api_key: bytes | None = None) -> None:
        """Checks the headers `Authorization` and `X-Api-Key`. One must have the key.

        The error never quotes them.
        """
        scheme, _, token = authorization.strip().partition(b" ")
        tokens = [token] if scheme.lower() == b"bearer" else []
        if api_key is not None:
            tokens.append(api_key)
        if not tokens:
            raise Unauthenticated("expected an API key, as `Authorization: Bearer KEY`")
        digests = (hashlib.sha256(token.strip()).digest() for token in tokens)
        if not any(hmac.compare_digest(each, self._digest) for each in digests):
            raise Unauthenticated("the API key is wrong")


def is_open_page(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and bool(_OPEN_PAGE.fullmatch(path))


def is_open_route(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and bool(_OPEN_PATH.fullmatch(path))


def is_open_method(method: str) -> bool:
    return bool(_OPEN_METHOD.fullmatch(method))
