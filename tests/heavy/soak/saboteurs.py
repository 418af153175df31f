"""Clients and accidents that harm some models, and must leave the others alone."""

import contextlib
import random
import time
from collections import Counter

import numpy as np
import psutil
import requests

from tests.support import graphs, stalls, v2
from tests.support.graphs import chain, longs, node
from tests.support.http2 import Http2Client, framed

VICTIMS = ("loop", "resize", "wide")
ENDLESS = 10**10
# `wide` answers this with 8 MB.
ROW = np.ones((1, 4000), np.float32)


def add_victims(root):
    graphs.save_settings(root / "loop", {"max_run_seconds": 3})
    graphs.save(root / "loop", graphs.counter())
    graphs.save_settings(root / "resize", {"max_memory_bytes": 300_000_000})
    graphs.save(root / "resize", graphs.enlarger())
    graphs.save(root / "wide", chain([node("Tile", "x by", "y")], by=longs(1, 500)))


class Actor:
    """Each of `KINDS` is a method that does one thing and names the outcome."""

    def run(self, kind, end, losses):
        counts = Counter()
        while time.monotonic() < end:
            started = time.monotonic()
            try:
                counts[getattr(self, kind)()] += 1
            except Exception as error:
                counts[losses.outcome(kind, error, started)] += 1
        return counts

    def generate(self, model, timeout=60, **body):
        return self.server.post(
            f"/v2/models/{model}/generate", json=body, timeout=timeout
        )


class Saboteur(Actor):
    KINDS = ("kill", "run_away", "stall", "use_victim")

    def __init__(self, server, spared_processes, seed):
        self.server, self.spared = server, set(spared_processes)
        self.random = random.Random(seed)

    def resize(self, value, side):
        return self.generate(
            "resize", x=[[[[value] * 2] * 2]], sizes=[1, 1, side, side]
        )

    def kill(self):
        time.sleep(self.random.uniform(3, 10))
        victims = [p for p in self.server.model_processes() if p not in self.spared]
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self.random.choice(victims).kill()
            return "model processes killed"
        return "kills that found no process"

    def run_away(self):
        time.sleep(self.random.uniform(0, 4))
        try:
            reply = self.random.choice(
                [
                    lambda: self.generate("loop", count=ENDLESS),
                    lambda: self.generate("loop", count=ENDLESS, timeout=0.2),
                    lambda: self.resize(1, 22400),
                ]
            )()
        except requests.Timeout:
            return "runaway requests, abandoned"
        return "runaway requests, ended" if reply.status_code == 503 else "wrong"

    def stall(self):
        upload = stalls.http_request("m", x=np.ones((1, 250_000), np.float32))
        parts = [upload[:30], upload[:-1], stalls.http_request("wide", x=ROW)]
        message = framed(v2.grpc_request("wide", x=ROW).SerializeToString())
        with contextlib.ExitStack() as stack:
            for part in parts * 8:
                stack.enter_context(stalls.send_part(self.server, part))
            client = stack.enter_context(Http2Client(self.server.grpc_port))
            client.ping()
            for data, is_whole in [(message, True), (message[:-1], False)]:
                client.send(client.start(), data, end=is_whole)
            # Some rounds outlast the server's time-out, and some hang up before it.
            time.sleep(self.random.uniform(1, 9))
        return "rounds of 26 stalled requests"

    def use_victim(self):
        time.sleep(0.05)
        number = self.random.randrange(100)
        is_loop = self.random.random() < 0.5
        reply = (
            self.generate("loop", count=number) if is_loop else self.resize(number, 4)
        )
        if reply.status_code == 503:
            return "valid, but in a process that was lost"
        return "right" if reply.json().get("y") == number else "wrong"
