"""Inflates a compressed HTTP body or gRPC message, within the size limit."""

import functools

from np_gzip_core.errors import FormatError
from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import Buffer, OverflowingStream, inflate

from ..core.errors import InvalidRequest, TooLarge
from ..core.threads import WorkerThreads
from ..protocols.codec import INLINE_BYTES


async def inflate_request(
    data: Buffer, what: str, threads: WorkerThreads | None = None
) -> bytes:
    """Inflates gzip or zlib data. `what` names the data in errors.

    Large data is inflated in `threads`. The default is one thread for the whole server,
    so that many small compression bombs take no more memory than one.
    """
    limit = max_request_bytes()
    try:
        if len(data) <= INLINE_BYTES:
            try:
                return _inflate(data, min(limit, INLINE_BYTES))
            except OverflowingStream:
                pass
        return await (threads or shared_thread()).run(_inflate, data, limit)
    except OverflowingStream:
        raise TooLarge(over_limit(f"the request's inflated {what}")) from None
    except FormatError as error:
        raise InvalidRequest(
            f"the {what} is marked as compressed, but {error}"
        ) from None


def _inflate(data: Buffer, limit: int) -> bytes:
    return bytes(inflate(bytes(data), limit))


@functools.cache
def shared_thread() -> WorkerThreads:
    return WorkerThreads(1)
