"""Clients of the models that nothing may harm. Some of their requests are bad."""

import json
import random
import socket
import time
from collections import Counter

import grpc
import numpy as np

from tests.support import v2


class Caller:
    """Version N of the model adds N, so each answer can be checked on its own."""

    def __init__(self, server, channel, model, seed):
        self.model, self.path = model, f"/v2/models/{model}/infer"
        self.server, self.stub = server, v2.stub(channel)
        self.random, self.counts = random.Random(seed), Counter()

    def run(self, end, losses):
        kinds = [self.rest, self.grpc, self.damaged, self.dropped, self.impatient]
        while time.monotonic() < end:
            (kind,) = self.random.choices(kinds, [50, 30, 10, 5, 5])
            rows = self.random.choice([1, 1, 1, 2, 5, 3000])
            numbers = np.random.default_rng(self.random.getrandbits(32))
            x = numbers.integers(0, 10**5, (rows, self.random.choice([3, 8])))
            started = time.monotonic()
            try:
                outcome = kind(x.astype(np.float32), f"{self.random.getrandbits(64):x}")
            except Exception as error:
                outcome = losses.outcome(kind.__name__, error, started)
            self.counts[outcome] += 1
        return self.counts

    def judge(self, x, y, version, same_id):
        return "right" if same_id and np.array_equal(y, x + int(version)) else "wrong"

    def rest(self, x, identifier):
        encode = self.random.choice([v2.plain, v2.zipped, v2.framed])
        request = encode(x=x) if encode is v2.framed else {"json": encode(x=x)}
        headers = request.pop("headers", {}) | {"X-Request-Id": identifier}
        reply = self.server.post(self.path, headers=headers, **request)
        y = v2.read(reply)["y"]
        head = json.loads(
            reply.content[: int(reply.headers.get(v2.HEADER_LENGTH, 1e9))]
        )
        return self.judge(x, y, head["model_version"], head["id"] == identifier)

    def grpc(self, x, identifier, timeout=60):
        request = v2.grpc_request(self.model, x=x)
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
        status = self.server.post(self.path, data=body).status_code
        return "bad, and refused" if status == 400 else "wrong"

    def dropped(self, x, _):
        body = json.dumps(v2.plain(x=x)).encode()
        head = f"POST {self.path} HTTP/1.1\r\nHost: x\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.server.port)) as connection:
            connection.sendall(head.encode() + body[: self.random.choice([9, None])])
        return "dropped"

    def impatient(self, x, identifier):
        try:
            return self.grpc(x, identifier, timeout=self.random.uniform(0, 0.01))
        except grpc.RpcError as error:
            if error.code().name == "DEADLINE_EXCEEDED":
                return "dropped"
            raise
