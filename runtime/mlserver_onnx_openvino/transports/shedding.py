"""Closes idle connections before the process runs out of file descriptors."""

import asyncio
import heapq
import resource
from typing import Protocol

# The other descriptors are kept for new models, their processes and scans of the
# repository.
_SHARE_OF_DESCRIPTORS = 0.75
# Closing this share at a time spreads the cost of the search.
_SHARE_SHED = 1 / 16


class Sheddable(Protocol):
    @property
    def transport(self) -> asyncio.Transport: ...

    def awaits_client(self) -> bool:
        """Returns whether the connection has no complete request that waits for a
        reply.
        """


class OpenConnections:
    """The connections of all ports. Only the event loop uses it."""

    def __init__(self) -> None:
        # This has the time of each connection's last data, on the loop's clock.
        self.heard_at: dict[Sheddable, float] = {}

    def add(self, connection: Sheddable) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # A new descriptor is the lowest free one, so its number says how many are in
        # use, with those of the models' files.
        socket = connection.transport.get_extra_info("socket")
        if socket and 0 < limit * _SHARE_OF_DESCRIPTORS <= socket.fileno():
            idle = (each for each in self.heard_at if each.awaits_client())
            count = int(len(self.heard_at) * _SHARE_SHED) + 1
            for each in heapq.nsmallest(count, idle, self.heard_at.__getitem__):
                self.remove(each)
                each.transport.abort()
        self.heard_at[connection] = asyncio.get_running_loop().time()

    def remove(self, connection: Sheddable) -> None:
        self.heard_at.pop(connection, None)


open_connections = OpenConnections()
