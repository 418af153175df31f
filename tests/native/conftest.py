import os
from pathlib import Path

import onnxruntime
import pytest
from onnx import TensorProto, helper

from mlserver_onnx_openvino.native.library import DOMAIN, instruction_sets, library_path


@pytest.fixture(scope="module", params=instruction_sets())
def run_operator(request):
    """Returns a function that runs one node. `make verify-native` has its own build."""
    library = library_path(request.param)
    if folder := os.environ.get("TEST_NATIVE_LIBRARIES"):
        library = Path(folder, library.name)

    def run(op_type, inputs, threads=2, **attributes):
        node = helper.make_node(
            op_type, inputs, ["y", "scratch"], domain=DOMAIN, **attributes
        )
        values = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), None
            )
            for name, array in inputs.items()
        ]
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
        model = helper.make_model(
            helper.make_graph([node], "one", values, [output]),
            opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)],
            ir_version=8,
        )
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(library))
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # An arena would hide an overrun from the address sanitizer.
        options.enable_cpu_mem_arena = False
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, inputs)[0]

    return run
