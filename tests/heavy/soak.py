"""Mixed REST and gRPC load with bad requests, dropped connections and version swaps."""

import argparse
import itertools
import json
import random
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from tests.support import graphs, v2
from tests.support.server import Server

PATH = "/v2/models/m/infer"
# Memory is flat if its last quarter is within this of its second.
GROWTH_ALLOWED = 1.1


class Caller:
    """Version N of the model adds N, so each answer can be checked on its own."""

    def __init__(self, server, channel, seed):
        self.server, self.stub = server, v2.stub(channel)
        self.random, self.counts = random.Random(seed), Counter()

    def run(self, end):
        kinds = [self.rest, self.grpc, self.damaged, self.dropped, self.impatient]
        while time.monotonic() < end:
            (kind,) = self.random.choices(kinds, [50, 30, 10, 5, 5])
            rows = self.random.choice([1, 1, 1, 2, 5, 3000])
            numbers = np.random.default_rng(self.random.getrandbits(32))
            x = numbers.integers(0, 10**5, (rows, self.random.choice([3, 8])))
            try:
                outcome = kind(x.astype(np.float32), f"{self.random.getrandbits(64):x}")
            except Exception as error:
                print(f"{kind.__name__}: {error!r:.300}", flush=True)
                outcome = "failed"
            self.counts[outcome] += 1
        return self.counts

    def judge(self, x, y, version, same_id):
        return "right" if same_id and np.array_equal(y, x + int(version)) else "wrong"

    def rest(self, x, identifier):
        encode = self.random.choice([v2.plain, v2.zipped, v2.framed])
        request = encode(x=x) if encode is v2.framed else {"json": encode(x=x)}
        headers = request.pop("headers", {}) | {"X-Request-Id": identifier}
        reply = self.server.post(PATH, headers=headers, **request)
        y = v2.read(reply)["y"]
        head = json.loads(
            reply.content[: int(reply.headers.get(v2.HEADER_LENGTH, 1e9))]
        )
        return self.judge(x, y, head["model_version"], head["id"] == identifier)

    def grpc(self, x, identifier, timeout=60):
        request = v2.grpc_request("m", x=x)
        request.id = identifier
        response = self.stub.ModelInfer(request, timeout=timeout)
        y = v2.grpc_read(response)["y"]
        return self.judge(x, y, response.model_version, response.id == identifier)

    def damaged(self, x, _):
        body = json.dumps(self.random.choice([v2.plain, v2.zipped])(x=x)).encode()
        at = self.random.randrange(len(body))
        body = body[:at] + self.random.choice(
            [b"\0", b"\xff" + body[at:], b'"' + body[at:]]
        )
        status = self.server.post(PATH, data=body).status_code
        return "bad, and refused" if status == 400 else "wrong"

    def dropped(self, x, _):
        body = json.dumps(v2.plain(x=x)).encode()
        head = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.server.port)) as connection:
            connection.sendall(head.encode() + body[: self.random.choice([9, None])])
        return "dropped"

    def impatient(self, x, identifier):
        try:
            return self.grpc(x, identifier, timeout=self.random.uniform(0, 0.01))
        except grpc.RpcError as error:
            if error.code().name == "DEADLINE_EXCEEDED" or "timeout" in error.details():
                return "dropped"
            raise


def swap_versions(server, home, end):
    """Returns the server's memory, taken before each swap."""
    memory = []
    for version in itertools.count(2):
        time.sleep(5)
        if time.monotonic() > end:
            break
        memory.append(server.memory() / 1e6)
        path = graphs.save(home / str(version), graphs.adder(version))
        if version % 5 == 0:
            path.write_bytes(b"corrupt")
        if version % 3 == 0:
            graphs.save(home / str(version - 1), graphs.adder(version - 1))
        shutil.rmtree(home / str(version - 3), ignore_errors=True)
    return memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="at least 30")
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        home = Path(root, "m")
        graphs.save(home / "1", graphs.adder(1))
        graphs.save_settings(home, max_batch_size=16)
        server = Server(
            root, parallel_workers=options.workers, openvino_poll_seconds=0.5
        )
        with server, server.wait().channel() as channel, ThreadPoolExecutor(8) as pool:
            end = time.monotonic() + options.seconds
            runs = [pool.submit(Caller(server, channel, n).run, end) for n in range(8)]
            memory = swap_versions(server, home, end)
            counts = sum((run.result() for run in runs), Counter())
            tracebacks = server.log.count("Traceback")
            left = server.metric("openvino_requests_in_flight")
    quarters = [statistics.median(part) for part in np.array_split(memory, 4)]
    for outcome in ("right", "bad, and refused", "dropped", "wrong", "failed"):
        print(f"{outcome}: {counts[outcome]}")
    print(
        f"version swaps: {len(memory)}; tracebacks: {tracebacks}; "
        f"left in flight: {left:g}"
    )
    print("memory in each quarter, MB:", *(round(quarter) for quarter in quarters))
    grew = quarters[3] > GROWTH_ALLOWED * quarters[1]
    sys.exit(bool(counts["wrong"] or counts["failed"] or tracebacks or left or grew))


if __name__ == "__main__":
    main()
