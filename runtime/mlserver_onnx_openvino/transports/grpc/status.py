"""Our errors as gRPC statuses."""

import grpc

from ...core.errors import RequestError

# The key is the HTTP status.
CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    499: grpc.StatusCode.CANCELLED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
# The text travels percent-encoded in a header, and clients take 8 KB of headers.
_MAX_DETAILS_BYTES = 2000


class CallError(Exception):
    """Ends a gRPC call with this status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


def status_details(error: RequestError | str) -> str:
    text = str(error).encode(errors="replace")
    return text[:_MAX_DETAILS_BYTES].decode(errors="ignore")
