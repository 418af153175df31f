"""Kills front ends, and tells the requests that this cuts off from those that fail."""

import contextlib
import random
import time
from collections import Counter

import grpc
import psutil
import requests

# A connection that was idle at a kill may still be tried this much later.
LATER_SECONDS = 1


class Losses:
    def __init__(self, server):
        self.server, self.times, self.random = server, [], random.Random(0)

    def cause(self, end):
        while time.monotonic() + 25 < end:
            time.sleep(self.random.uniform(5, 20))
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                victim = self.random.choice(self.server.frontends())
                self.times.append(time.monotonic())
                victim.kill()
        return Counter({"front ends killed": len(self.times)})

    def outcome(self, what, error, started):
        """Only a broken connection at the time of a kill is excused."""
        is_broken = isinstance(error, requests.ConnectionError | ConnectionError) or (
            isinstance(error, grpc.RpcError)
            and error.code().name == "UNAVAILABLE"
            and not dict(error.trailing_metadata() or ()).get("x-request-id")
        )
        is_broken |= isinstance(error, requests.exceptions.ChunkedEncodingError)
        if is_broken and any(at > started - LATER_SECONDS for at in self.times):
            return "cut off, as their front end was killed"
        print(f"{what}: {error!r:.300}", flush=True)
        return "failed"
