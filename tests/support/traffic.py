"""Steady REST, gRPC and readiness traffic to a model made by `graphs.adder`."""

import contextlib
import itertools
import threading
import time

import numpy as np

from tests.support import v2


def amount(server, path="m"):
    """What the model adds, which tells its versions apart. None on an error."""
    reply = server.post(f"/v2/models/{path}/generate", json={"x": 0})
    return reply.json().get("y")


@contextlib.contextmanager
def traffic(server):
    """Yields the list of faults. Version N must add N, or N + 0.5 once replaced."""
    faults, stop = [], threading.Event()

    def check(x, y, version):
        assert (np.floor(y - x) == int(version)).all(), (x, y, version)

    def rest(x):
        reply = server.post("/v2/models/m/infer", json=v2.plain(x=x))
        check(x, v2.read(reply)["y"], reply.json()["model_version"])

    def grpc(x):
        response = v2.stub(channel).ModelInfer(v2.grpc_request("m", x=x))
        check(x, v2.grpc_read(response)["y"], response.model_version)

    def ready(_):
        server.get("/v2/health/ready").raise_for_status()
        server.get("/v2/models/m/ready").raise_for_status()

    def repeat(send):
        for number in itertools.count():
            try:
                send(np.full((1, 2), number, np.float32))
            except Exception as fault:
                faults.append(fault)
            if stop.is_set():
                return
            time.sleep(0.005)

    threads = [threading.Thread(target=repeat, args=[s]) for s in (rest, grpc, ready)]
    with server.channel() as channel:
        for thread in threads:
            thread.start()
        try:
            yield faults
        finally:
            stop.set()
            for thread in threads:
                thread.join()
