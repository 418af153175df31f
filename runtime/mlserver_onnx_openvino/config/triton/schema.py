"""Triton's protobuf messages, from the package `tritonclient`.

Importing its generated modules would fail, as MLServer has defined the same names. So
their descriptors are read from the source, into a pool of our own.
"""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory

_MODULES = ("model_config_pb2.py", "service_pb2.py")


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(
        _pool().FindMessageTypeByName(f"inference.{name}")
    )


@functools.cache
def _pool() -> Any:
    package = importlib.util.find_spec("tritonclient")
    assert package and package.submodule_search_locations, "MLServer depends on it"
    pool = descriptor_pool.DescriptorPool()
    for name in _MODULES:
        path = Path(next(iter(package.submodule_search_locations)), "grpc", name)
        nodes = ast.walk(ast.parse(path.read_bytes()))
        values = (node.value for node in nodes if isinstance(node, ast.Constant))
        pool.AddSerializedFile(max((v for v in values if type(v) is bytes), key=len))
    return pool
