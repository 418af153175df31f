"""Carries out a `ConvertRequest`, in the child process."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.transformers.optimizer import optimize_model

from ..core.child import report_status
from ..core.errors import LoadError
from ..core.messages import CPU
from .graphs import read_graph, write_graph
from .quantisation import quantise_dynamically, quantise_statically
from .request import BITS, GRAPHS, Change, ConvertRequest
from .sensitivity import rank_layers
from .weights import quantise_file


def convert(request: ConvertRequest, folder: Path) -> list[str]:
    """Converts the graphs. For `SENSITIVITY`, returns the ranked layers instead."""
    # The quantiser's advice is for those who call it themselves.
    logging.disable()
    # The libraries write scratch files, which are then removed with the folder.
    tempfile.tempdir = str(folder)
    os.chdir(folder)
    try:
        if request.change == Change.SENSITIVITY:
            return rank_layers(
                read_graph(request.files[0]), request.calibration, folder
            )
        for file in request.files:
            target = folder / GRAPHS / file.name
            if bits := BITS.get(request.change):
                report = functools.partial(report_status, folder, step=file.name)
                quantise_file(file, target, bits, request.for_openvino, report)
            else:
                write_graph(_changed(file, request, folder), target)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"the converter failed with {error!r:.300}") from None
    return []


def _changed(file: Path, request: ConvertRequest, scratch: Path) -> onnx.ModelProto:
    model = read_graph(file)
    match request.change:
        case Change.FUSED:
            return _fused(model, scratch)
        case Change.DYNAMIC_INT8:
            return quantise_dynamically(model, request.spared, scratch)
    return quantise_statically(model, request.calibration, request.spared, scratch)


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
