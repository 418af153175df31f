"""Carries out an `Order`, in the child process."""

import os
import pickle
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.transformers.optimizer import optimize_model

from ..core.errors import LoadError
from ..core.messages import CPU
from .graphs import read_graph, write_graph
from .launcher import GRAPHS, ORDER_FILE, RESULT_FILE, Change, Order
from .quantisation import quantise_dynamically, quantise_statically
from .sensitivity import rank_layers


def convert_here(folder: Path) -> None:
    order: Order = pickle.loads((folder / ORDER_FILE).read_bytes())
    # The libraries write scratch files, which are then removed with the folder.
    tempfile.tempdir = str(folder)
    os.chdir(folder)
    result: list[str] | LoadError = []
    try:
        for file in order.files:
            if order.change == Change.SENSITIVITY:
                result = rank_layers(read_graph(file), order.calibration, folder)
            else:
                write_graph(_changed(file, order, folder), folder / GRAPHS / file.name)
    except LoadError as error:
        result = error
    except Exception as error:
        result = LoadError(f"the converter failed with {error!r:.300}")
    (folder / RESULT_FILE).write_bytes(pickle.dumps(result))


def _changed(file: Path, order: Order, scratch: Path) -> onnx.ModelProto:
    model = read_graph(file)
    match order.change:
        case Change.FUSED:
            return _fused(model, scratch)
        case Change.DYNAMIC_INT8:
            return quantise_dynamically(model, order.spared, scratch)
    return quantise_statically(model, order.calibration, order.spared, scratch)


def _fused(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """A transformer gets ONNX Runtime's own operators. Others keep standard ones."""
    before = len(model.graph.node)
    if any(value.name == "input_ids" for value in model.graph.input):
        types = {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
        fused: onnx.ModelProto = optimize_model(model, "bert", opt_level=0).model
        if types != {v.name: v.type.tensor_type.elem_type for v in fused.graph.input}:
            raise LoadError("fusing would change the graph's inputs")
        # The optimiser does not declare the domain of the operators that it adds.
        declared = {opset.domain for opset in fused.opset_import}
        for domain in {node.domain for node in fused.graph.node} - declared - {""}:
            fused.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    else:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = (
            onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        )
        options.optimized_model_filepath = str(scratch / "fused.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])
        fused = onnx.load(scratch / "fused.onnx")
    if len(fused.graph.node) >= before:
        raise LoadError("there is nothing to fuse")
    return fused
