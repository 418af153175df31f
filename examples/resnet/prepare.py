"""Export ResNet-50, behind the image pipeline, to MODELS/resnet."""

import json
import sys
from pathlib import Path

import torch
from transformers import ResNetForImageClassification

PIPELINE = {
    "type": "image_classification",
    "resize": 256,
    "crop": 224,
    "resample": "bicubic",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}

model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
folder = Path(sys.argv[1], "resnet")
# A server skips a folder whose name ends in .tmp.
draft = folder / "1.tmp"
draft.mkdir(parents=True, exist_ok=True)
torch.onnx.export(
    model,
    (torch.zeros(1, 3, 224, 224),),
    draft / "model.onnx",
    input_names=["pixel_values"],
    output_names=["logits"],
    dynamic_axes={"pixel_values": {0: "n"}, "logits": {0: "n"}},
    dynamo=False,
)
labels = [label for _, label in sorted(model.config.id2label.items())]
(folder / "labels.txt").write_text("\n".join(labels))
(folder / "1").mkdir(exist_ok=True)
(draft / "model.onnx").replace(folder / "1/model.onnx")
draft.rmdir()
settings = {"parameters": {"extra": {"pipeline": PIPELINE}}}
(folder / "model-settings.json").write_text(json.dumps(settings, indent=2))
