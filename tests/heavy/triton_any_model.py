"""For Triton's Python backend: runs the graph that graph.txt names."""

from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        graph = Path(__file__).with_name("graph.txt").read_text()
        self.session = onnxruntime.InferenceSession(
            graph, providers=["CPUExecutionProvider"]
        )
        self.names = [output.name for output in self.session.get_outputs()]

    def execute(self, requests):
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            outputs = map(triton.Tensor, self.names, self.session.run(None, inputs))
            responses.append(triton.InferenceResponse(list(outputs)))
        return responses
