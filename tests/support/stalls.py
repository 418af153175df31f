"""Clients that stop in the middle of a request or of a reply."""

import contextlib
import socket

from tests.support import v2


def connect(server):
    connection = socket.socket()
    # A small buffer, so that a reply which is not read stays in the server.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    return connection


def send_part(server, data):
    connection = connect(server)
    with contextlib.suppress(ConnectionError):  # It may have been refused already.
        connection.sendall(data)
    return connection


def http_request(model, **arrays):
    request = v2.framed(**arrays)
    headers = request["headers"] | {"Host": "x", "Content-Length": len(request["data"])}
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Connection: close"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + request["data"]


def read_to_end(connection):
    """All that the server sends until it closes or resets the connection."""
    received = bytearray()
    with connection, contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 20):
            received += data
    return bytes(received)
