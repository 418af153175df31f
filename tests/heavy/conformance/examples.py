"""One ordinary request for each operator, from which the edge search starts."""

from collections import defaultdict

import numpy as np
import onnx

from tests.support.graphs import model, node, tensor
from tests.support.v2 import datatype_of

from .node_tests import CPU, open_bare, with_text

# Their results differ from run to run by design, or their input is a number of steps.
LEFT_OUT = {"Bernoulli", "Dropout", "Loop", "RandomUniformLike"}
MOST_OF_AN_OPERATOR = 5
OLDER_OPSETS = (22, 18, 13)
TREE = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [2, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
THREE, SIX = [1.0, 2.0, 3.0], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
VECTORS = {
    "kernel_type": "RBF",
    "kernel_params": [1.0, 0.0, 3.0],
    "rho": [0.5],
    "coefficients": [1.0, -1.0],
    "support_vectors": SIX,
}
CLASSES = {"classlabels_ints": [0, 1]}


def leaves(prefix, ids):
    columns = {"treeids": [0, 0], "nodeids": [1, 2], "ids": ids, "weights": [1.0, 2.0]}
    return TREE | {f"{prefix}_{key}": column for key, column in columns.items()}


# The attributes of the operators that scikit-learn's exports use.
CLASSICAL = {
    "Scaler": {"scale": THREE, "offset": THREE},
    "Normalizer": {"norm": "L2"},
    "Imputer": {"imputed_value_floats": THREE, "replaced_value_float": 0.0},
    "FeatureVectorizer": {"inputdimensions": [3]},
    "OneHotEncoder": {"cats_int64s": [0, 1]},
    "LinearRegressor": {"coefficients": THREE, "intercepts": [1.0]},
    "LinearClassifier": {"coefficients": SIX, "intercepts": [1.0, 2.0], **CLASSES},
    "SVMRegressor": {"n_supports": 2, **VECTORS},
    "SVMClassifier": {"vectors_per_class": [1, 1], **CLASSES, **VECTORS},
    "TreeEnsembleRegressor": {"n_targets": 1, **leaves("target", [0, 0])},
    "TreeEnsembleClassifier": {"classlabels_int64s": [0, 1], **leaves("class", [0, 1])},
}


def own_examples():
    """What ONNX's examples lack: the opset, the node and its inputs."""
    random = np.random.default_rng(0)

    def drawn(**shapes):
        return {name: random.random(s, np.float32) for name, s in shapes.items()}

    rows = drawn(x=(2, 3))
    yield 10, node("Pad", "x", "y", mode="reflect", pads=[0, 1, 0, 1]), rows
    yield 9, node("TopK", "x", "y i", k=2), rows
    yield 9, node("Slice", "x", "y", starts=[1], ends=[3]), rows
    regions = drawn(x=(1, 2, 4, 4), rois=(1, 5))
    yield 18, node("MaxRoiPool", "x rois", "y", pooled_shape=[2, 2]), regions
    for op, width in {"LSTM": 8, "GRU": 6, "RNN": 2}.items():
        inputs = drawn(x=(3, 2, 2), w=(1, width, 2), r=(1, width, 2), b=(1, 2 * width))
        inputs |= {"lengths": np.array([1, 3], np.int32), **drawn(h=(1, 2, 2))}
        yield 18, node(op, " ".join(inputs), "y z", hidden_size=2), inputs
    for op, attributes in CLASSICAL.items():
        outputs = "y p" if op.endswith("Classifier") else "y"
        yield 18, node(op, "x", outputs, domain="ai.onnx.ml", **attributes), rows


def model_of(opset, only, inputs):
    found = model(
        [only],
        [tensor(name, datatype_of(a), a.shape) for name, a in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in only.output],
        opset,
    )
    found.opset_import.add(domain="ai.onnx.ml", version=3)
    return found


def runs(example, inputs):
    try:
        open_bare(example, CPU).run(None, inputs)
    except Exception:
        return False
    return True


def in_a_supported_opset(example, inputs):
    """ONNX writes its examples for its newest opset, which ONNX Runtime may lack."""
    for newest in (None, *OLDER_OPSETS):
        for opset in example.opset_import:
            if newest and not opset.domain:
                opset.version = min(opset.version, newest)
        if runs(example, inputs):
            return True
    return False


def examples(cases):
    """The name, model and inputs of the examples that differ most from each other."""
    of_operator = defaultdict(dict)
    for case in cases:
        only, *others = case.model.graph.node
        if others or not case.is_carried or only.op_type in LEFT_OUT:
            continue
        inputs = with_text(case.inputs)
        words = sorted(a.s or a.name.encode() for a in only.attribute)
        kind = (*words, *((a.ndim, a.dtype.kind) for a in inputs.values()))
        if in_a_supported_opset(case.model, inputs):
            of_operator[only.op_type].setdefault(kind, (case.name, case.model, inputs))
    for found in of_operator.values():
        step = -(-len(found) // MOST_OF_AN_OPERATOR)
        yield from list(found.values())[::step]
    for opset, only, inputs in own_examples():
        example = model_of(opset, only, inputs)
        assert runs(example, inputs), only.op_type
        yield f"{only.op_type} at opset {opset}", example, inputs
