"""Put the digit model, behind the image pipeline, in MODELS/digits."""

import json
import shutil
import sys
from pathlib import Path

MODEL = Path(__file__).parents[2] / "models/mnist-onnx-openvino/v0.1.0/model.onnx"
SETTINGS = {
    "max_batch_size": 32,
    "parameters": {"extra": {"pipeline": {"type": "image_classification", "top_k": 1}}},
}

folder = Path(sys.argv[1], "digits")
(folder / "1").mkdir(parents=True, exist_ok=True)
shutil.copy(MODEL, folder / "1")
(folder / "model-settings.json").write_text(json.dumps(SETTINGS, indent=2))
