"""Runs a model's task step by step, all items of a request in one run."""

from mlserver_onnx_openvino.backends.opening import open_task
from mlserver_onnx_openvino.backends.spec import ModelSpec, Verification
from mlserver_onnx_openvino.config.files import ModelFiles
from mlserver_onnx_openvino.config.settings import ModelOptions
from mlserver_onnx_openvino.core.messages import InferRequest
from mlserver_onnx_openvino.engine.tuning import Tuning
from mlserver_onnx_openvino.loading.kinds import chosen_task, detected_task
from tests.support.hub import texts


class Steps:
    def __init__(self, opened, folder, pipeline=None):
        options, files = ModelOptions(pipeline=pipeline), ModelFiles.locate(folder)
        found = detected_task(files.folders, opened.plan.signature)
        result = Verification(
            opened.plan, chosen_task(options.pipeline) if pipeline else found
        )
        spec = ModelSpec("m", options, Tuning(), result, folder, files, ())
        self._opened, (self.task, self.detection) = opened, open_task(spec)

    def __call__(self, parameters=None, **inputs):
        inputs = {name: texts(*given) for name, given in inputs.items()}
        task, request = (
            self.task,
            InferRequest("id", inputs, parameters or {}, False, 0),
        )
        parsed = task.parameters_type.parse(request.parameters)
        items = list(task.preprocess(request, parsed))
        results = task.split(self._opened(**task.collate(items)), items)
        return task.postprocess(results, request, parsed)

    def embed(self, *given, **parameters):
        return self(parameters, text_input=given)["embedding"]
