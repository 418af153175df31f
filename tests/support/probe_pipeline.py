"""A user's pipeline that does as a request's parameters say. Copied to a model."""

import logging
import os
import time
from pathlib import Path

import numpy as np

from mlserver_onnx_openvino import InvalidRequest, Pipeline, TensorSpec


class Probe(Pipeline):
    """Answers each text with its length after the graph, and the `suffix` option."""

    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (TensorSpec("text_output", "BYTES", (-1,)),)

    def preprocess(self, inputs, parameters):
        logging.getLogger("mlserver.user").info("preprocessing")
        if "touch" in parameters:
            Path(parameters["touch"]).touch()
        while "until" in parameters and not Path(parameters["until"]).exists():
            time.sleep(0.01)
        if "refuse" in parameters:
            raise InvalidRequest("refused as asked")
        if "crash" in parameters:
            raise ZeroDivisionError("crashed as asked")
        return {"x": np.array([[len(text)] for text in inputs["text_input"]], "f")}

    def postprocess(self, outputs, inputs, parameters):
        if "pid" in parameters:
            return {"text_output": [str(os.getpid())]}
        suffix = self.options.get("suffix", "")
        return {"text_output": [f"{value:g}{suffix}" for (value,) in outputs["y"]]}
