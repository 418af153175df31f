"""Fuses each RMS norm into one operator, with the residual sum that comes before it."""

from ....verification.graph.protos import attribute
from .editor import MICROSOFT, Editor

RMS_NORM = "SimplifiedLayerNormalization"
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
    for node in editor.nodes:
        found = node.op_type == "Mul" and editor.match(node.output[0], *_NORMS)
        if not found or (weight := editor.constant(found["weight"])) is None:
            continue
        mean = editor.producers[found["ReduceMean"]]
        given = editor.constant(mean.input[-1])
        axes = attribute(mean, "axes") if given is None else given.tolist()
        if axes == [-1] and weight.ndim == 1:
            editor.op(
                RMS_NORM,
                found["x"],
                found["weight"],
                outputs=node.output,
                epsilon=editor.scalar(found["#epsilon"]),
                axis=-1,
            )
    editor.commit()


def fuse_residuals(editor: Editor) -> None:
    activations = editor.downstream(["input_ids"])
    for node in editor.nodes:
        found = node.op_type == RMS_NORM and editor.match(
            node.input[0], ("Add", "a", "b")
        )
        if found and {found["a"], found["b"]} <= activations:
            editor.op(
                f"Skip{RMS_NORM}",
                found["a"],
                found["b"],
                node.input[1],
                outputs=[node.output[0], "", "", found["Add"]],
                epsilon=attribute(node, "epsilon"),
                domain=MICROSOFT,
            )
    editor.commit()
