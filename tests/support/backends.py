"""A backend whose stream a test feeds by hand."""

import asyncio

import numpy as np

from mlserver_onnx_openvino.backends.base import Backend
from mlserver_onnx_openvino.config.model_info import ModelInfo, ModelKind
from mlserver_onnx_openvino.core.messages import CPU, InferResult, Placement, Statistics
from mlserver_onnx_openvino.core.tensors import Signature, TensorSpec

SPEC = TensorSpec("x", "INT64", (1,))
SIGNATURE, PLACEMENT = Signature((SPEC,), (SPEC,)), Placement(CPU, "CPU", "f32", 0, 1)


class PartsBackend(Backend):
    """Echoes a request, or streams what is put in `parts` up to a None or an error."""

    info = ModelInfo(ModelKind.GRAPH, SIGNATURE, SIGNATURE, PLACEMENT, 1)

    def __init__(self):
        self.parts, self.is_stream_open = asyncio.Queue(), False

    async def infer(self, request):
        return InferResult(request.inputs, 0, 0, PLACEMENT)

    async def stream(self, request):
        self.is_stream_open = True
        try:
            while (part := await self.parts.get()) is not None:
                if isinstance(part, Exception):
                    raise part
                yield InferResult({"x": np.array([part])}, 0, 0, PLACEMENT)
        finally:
            self.is_stream_open = False

    def statistics(self):
        return Statistics(queued=self.parts.qsize())

    async def close(self):
        self.parts.put_nowait(None)
