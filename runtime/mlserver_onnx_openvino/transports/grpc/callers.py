"""Finds out who makes a gRPC call."""

import urllib.parse
from typing import Any

from ...core.caller import Caller
from ..headers import caller_of


def grpc_caller(context: Any) -> Caller:
    """Returns the caller. `context` is grpc.aio's context, or our own `Call`."""
    # A peer looks like `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`.
    _, _, address = urllib.parse.unquote(context.peer()).partition(":")
    host, _, _ = address.rpartition(":")
    return caller_of(context.invocation_metadata(), host.strip("[]") or None)
