"""Fuses each RMS norm into one operator, with the residual sum that comes before it."""

from ....graph.editor import Editor
from ....graph.fused import RMS_NORM, rms_norm, rms_norm_of_sum
from ....graph.protos import attribute

_ROOT = ("Sqrt", ("Add", ("ReduceMean", ("Pow", "x", 2.0)), "#epsilon"))
_NORMS = [
    ("Mul", "weight", scaled)
    for scaled in (
        ("Mul", "x", ("Div", 1.0, _ROOT)),
        ("Mul", "x", ("Reciprocal", _ROOT)),
        ("Div", "x", _ROOT),
    )
]


def fuse_norms(editor: Editor) -> None:
    for node in editor.index.nodes:
        captures = node.op_type == "Mul" and editor.match(node.output[0], *_NORMS)
        if not captures or (weight := editor.values(captures["weight"])) is None:
            continue
        mean = editor.index.producers[captures["ReduceMean"]]
        axes_input = editor.values(mean.input[-1])
        axes = attribute(mean, "axes") if axes_input is None else axes_input.tolist()
        epsilon = editor.scalar(captures["#epsilon"])
        if axes == [-1] and weight.ndim == 1 and epsilon is not None:
            rms_norm(editor, captures["x"], captures["weight"], epsilon, node.output)
    editor.commit()


def fuse_residuals(editor: Editor) -> None:
    activations = editor.index.downstream(["input_ids"])
    for node in editor.index.nodes:
        captures = node.op_type == RMS_NORM and editor.match(
            node.input[0], ("Add", "a", "b")
        )
        if captures and {captures["a"], captures["b"]} <= activations:
            terms = captures["a"], captures["b"]
            epsilon = attribute(node, "epsilon")
            outputs = node.output[0], captures["Add"]
            rms_norm_of_sum(editor, terms, node.input[1], epsilon, outputs)
    editor.commit()
