"""A bare HTTP/2 client, for what gRPC libraries would never send or never show."""

import socket
import struct
from collections import defaultdict
from dataclasses import dataclass, field

import ngh2

INFER = "/inference.GRPCInferenceService/ModelInfer"
GRPC = {"content-type": "application/grpc", "te": "trailers"}


def framed(message, compressed=False):
    return struct.pack(">BI", compressed, len(message)) + message


@dataclass
class Reply:
    # With the trailers.
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    is_complete: bool = False
    reset_code: int | None = None


class Http2Client:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self.h2.initiate_connection()
        self.replies, self.other_events = defaultdict(Reply), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def start(self, path=INFER, headers=GRPC, method="POST", end=False):
        fields = {":method": method, ":scheme": "http", ":authority": "test"}
        fields |= {":path": path, **headers}
        pairs = [(key.encode(), value.encode()) for key, value in fields.items()]
        stream = self.h2.send_request(pairs, end_stream=end)
        self.flush()
        return stream

    def send(self, stream, data, end=False):
        self.h2.send_data(stream, data, end_stream=end)
        self.flush()

    def call(self, body, path=INFER, headers=GRPC):
        stream = self.start(path, headers)
        self.send(stream, body, end=True)
        return self.reply(stream)

    def cancel(self, stream):
        self.h2.reset_stream(stream)
        self.flush()

    def reply(self, stream):
        self.read_until(lambda: self.replies[stream].is_complete)
        return self.replies[stream]

    def events(self, kind):
        return [event for event in self.other_events if isinstance(event, kind)]

    def ping(self):
        """Returns once the server has handled all that was sent before."""
        answered = len(self.events(ngh2.PingAcknowledged))
        self.h2.ping()
        self.read_until(lambda: len(self.events(ngh2.PingAcknowledged)) > answered)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def read_until(self, condition):
        while not condition():
            self.flush()
            data = self.socket.recv(1 << 20)
            assert data, f"the server hung up after {self.other_events[-3:]}"
            self.h2.receive_data(data)
            for event in self.h2.events():
                self._note(event)

    def _note(self, event):
        if isinstance(event, ngh2.ResponseReceived | ngh2.TrailersReceived):
            reply = self.replies[event.stream_id]
            reply.headers |= {k.decode(): v.decode() for k, v in event.headers}
            reply.is_complete = getattr(event, "end_stream", True)
        elif isinstance(event, ngh2.DataReceived):
            reply = self.replies[event.stream_id]
            reply.body += event.data
            reply.is_complete = event.end_stream
        elif isinstance(event, ngh2.StreamReset):
            reply = self.replies[event.stream_id]
            reply.reset_code, reply.is_complete = event.error_code, True
        else:
            self.other_events.append(event)
