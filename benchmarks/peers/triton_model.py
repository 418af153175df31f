"""The `model.py` that Triton's Python backend runs: one OpenVINO thread an instance."""

import json
import os
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = (
            onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        )
        properties = {"CPU": {"NUM_STREAMS": "0", "INFERENCE_PRECISION_HINT": "f32"}}
        provider = {"device_type": "CPU", "load_config": json.dumps(properties)}
        self._session = onnxruntime.InferenceSession(
            os.path.join(arguments["model_repository"], "1", "graph.bin"),
            options,
            providers=[("OpenVINOExecutionProvider", provider)],
        )
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._output = self._session.get_outputs()[0].name

    def execute(self, requests: list[Any]) -> list[Any]:
        feed = {}
        for name in self._inputs:
            parts = [
                backend.get_input_tensor_by_name(request, name).as_numpy()
                for request in requests
            ]
            feed[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
        (rows,) = self._session.run([self._output], feed)
        # Every request of the workloads has one row.
        return [
            backend.InferenceResponse([backend.Tensor(self._output, rows[i : i + 1])])
            for i in range(len(requests))
        ]
