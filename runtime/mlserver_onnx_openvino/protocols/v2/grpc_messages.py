"""MLServer's protobuf messages, without the 45 MB that importing MLServer takes."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["pb"]

_NAME = "mlserver.grpc.dataplane_pb2"

if TYPE_CHECKING:
    from mlserver.grpc import dataplane_pb2 as pb
elif (pb := sys.modules.get(_NAME)) is None:
    _package = Path(importlib.util.find_spec("mlserver").origin).parent
    _spec = importlib.util.spec_from_file_location(
        _NAME, _package / "grpc/dataplane_pb2.py"
    )
    # It is registered under its real name, so that MLServer would get the same classes.
    pb = importlib.util.module_from_spec(_spec)
    sys.modules[_NAME] = pb
    _spec.loader.exec_module(pb)
