"""A model repository in Triton's form. `triton_checks.py` knows what it must answer."""

import onnx

from tests.support import graphs
from tests.support.graphs import floats, node, tensor

ONNX = 'platform: "onnxruntime_onnx"\n'
ROWS = """
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 3 ] } ]
"""
BATCHED = ONNX + "max_batch_size: 8" + ROWS
CONFIGS = {
    "specific": BATCHED + "version_policy { specific { versions: [ 1, 2 ] } }",
    "latest": BATCHED + "version_policy: { latest: { num_versions: 1 } }",
    "named": BATCHED + 'default_model_filename: "weights.bin"',
    "external": BATCHED,
    "tuned": BATCHED
    + """
        dynamic_batching {
          preferred_batch_size: [ 4 ]  # Only Triton has a use for this.
          default_queue_policy {
            max_queue_size: 50 default_timeout_microseconds: 9000000
          }
        }
        instance_group [ { count: 2 kind: KIND_CPU }, { count: 1 kind: KIND_CPU } ]
    """,
    "labelled": ONNX
    + """
        max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: 3 }
        output { name: "same" data_type: TYPE_FP32 dims: 3 label_filename: "pets.txt" }
        output {
          name: "negated" data_type: TYPE_FP32 dims: 3 label_filename: "few.txt"
        }
        output { name: "plain" data_type: TYPE_FP32 dims: 3 }
    """,
    "reshaped": ONNX
    + """
        input {
          name: "x" data_type: TYPE_FP32 dims: [ 2, 2 ] reshape { shape: [ 1, 4 ] }
        }
        output {
          name: "y" data_type: TYPE_FP32 dims: [ 1, 2, 2 ] reshape { shape: [ 1, 4 ] }
          label_filename: "corners.txt"
        }
    """,
    "unbatched": ONNX + ROWS,
    "ragged": ONNX + "max_batch_size: 8" + ROWS.replace("[ 3 ]", "[ -1 ]"),
    "optional": ONNX
    + """
        input { name: "x" data_type: TYPE_FP32 dims: 3 }
        input { name: "amount" data_type: TYPE_FP32 dims: 1 optional: true }
        output { name: "y" data_type: TYPE_FP32 dims: 3 }
    """,
    "product": ONNX
    + """
        max_batch_size: 8
        input { name: "a" data_type: TYPE_FP32 dims: 3 }
        input { name: "b" data_type: TYPE_FP32 dims: 3 }
        output { name: "y" data_type: TYPE_FP32 dims: 3 }
    """,
    # (x + 1) * (x + 2), with its steps in no useful order.
    "diamond": """
        platform: "ensemble" max_batch_size: 8
        input { name: "IN" data_type: TYPE_FP32 dims: 3 }
        output { name: "OUT" data_type: TYPE_FP32 dims: 3 label_filename: "pets.txt" }
        ensemble_scheduling { step [
          { model_name: "product" model_version: -1
            input_map { key: "a" value: "left" } input_map { key: "b" value: "right" }
            output_map { key: "y" value: "OUT" } },
          { model_name: "specific" model_version: 1
            input_map { key: "x" value: "IN" } output_map { key: "y" value: "left" } },
          { model_name: "specific" model_version: -1
            input_map { key: "x" value: "IN" } output_map { key: "y" value: "right" } }
        ] }
    """,
    # An ensemble within an ensemble, and a model that takes no batch.
    "nested": """
        platform: "ensemble" max_batch_size: 0
        input { name: "IN" data_type: TYPE_FP32 dims: [ 1, 3 ] }
        input { name: "AMOUNT" data_type: TYPE_FP32 dims: 1 optional: true }
        output { name: "OUT" data_type: TYPE_FP32 dims: 3 }
        ensemble_scheduling { step [
          { model_name: "diamond" model_version: -1
            input_map { key: "IN" value: "IN" }
            output_map { key: "OUT" value: "mid" } },
          { model_name: "optional" model_version: -1
            input_map { key: "x" value: "mid" }
            input_map { key: "amount" value: "AMOUNT" }
            output_map { key: "y" value: "OUT" } }
        ] }
    """,
}
# Triton could serve these, and we cannot. Each has the words of its reason.
REFUSED = {
    "stateful": (BATCHED + "sequence_batching { }", "sequence_batching"),
    "scripted": ('backend: "python"' + ROWS, "backend 'python'"),
    "planned": (ROWS, "no version has an ONNX file"),
    "stranded": (CONFIGS["diamond"].replace('"product"', '"scripted"'), "'scripted'"),
}


def _models():
    rows = tensor("x", shape=["n", 3])
    three = [tensor(name, shape=["n", 3]) for name in ("same", "negated", "plain")]
    copies = [node("Abs", "x", "same"), node("Neg", "x", "negated")]
    optional = graphs.adder(7, [3])
    optional.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(floats(7), "amount")
    )
    optional.graph.input.append(tensor("amount", shape=[1]))
    factors = [tensor(name, shape=["n", 3]) for name in "aby"]
    return {
        **{f"specific/{n}/model.onnx": graphs.adder(n) for n in (1, 2, 3)},
        **{
            f"latest/{n}/model.onnx": graphs.adder(int(n[-1])) for n in ("1", "2", "v3")
        },
        "named/1/model.onnx": graphs.adder(100),
        "named/1/weights.bin": graphs.adder(5),
        "tuned/1/model.onnx": graphs.adder(1),
        "labelled/1/model.onnx": graphs.model(
            [*copies, node("Relu", "x", "plain")], [rows], three
        ),
        "reshaped/1/model.onnx": graphs.model(
            [node("Add", "x steps", "y")],
            [tensor("x", shape=[1, 4])],
            [tensor("y", shape=[1, 4])],
            steps=floats(10, 40, 30, 20),
        ),
        "unbatched/1/model.onnx": graphs.adder(1, [3]),
        "ragged/1/model.onnx": graphs.adder(1),
        "optional/1/model.onnx": optional,
        "product/1/model.onnx": graphs.model(
            [node("Mul", "a b", "y")], factors[:2], factors[2:]
        ),
    }


def save(root, with_refused=True):
    for path, model in _models().items():
        graphs.save(root, model, path)
    external = graphs.heavy(3, amount=6)
    (folder := root / "external/1/model.onnx").mkdir(parents=True)
    onnx.save(
        external, folder / "model.onnx", save_as_external_data=True, size_threshold=9
    )
    refused = {name: config for name, (config, _) in REFUSED.items() if with_refused}
    for name, config in (CONFIGS | refused).items():
        (root / name / "1").mkdir(parents=True, exist_ok=True)
        (root / name / "config.pbtxt").write_text(f'name: "{name}"\n{config}\n')
    if with_refused:
        graphs.save(root / "stateful/1", graphs.adder(1))
        (root / "scripted/1/model.py").touch()
        (root / "planned/1/model.plan").touch()
        (root / "stranded/pets.txt").touch()
    for name in ("labelled", "diamond"):
        (root / name / "pets.txt").write_text("cat\ndog\nfish\n")
    (root / "labelled/few.txt").write_text("first\nsecond\n")
    (root / "reshaped/corners.txt").write_text("nw\nne\nsw\nse\n")
    return root
