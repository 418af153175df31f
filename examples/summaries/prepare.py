"""Put t5-small, as one graph that holds its decoding loop, in MODELS/summaries."""

import json
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from t5_graph import build

PIPELINE = {"type": "text_to_text", "prefix": "summarize: ", "max_length": 512}

config, weights, tokenizer = (
    hf_hub_download("google-t5/t5-small", name)
    for name in ("config.json", "model.safetensors", "tokenizer.json")
)
model = build(json.loads(Path(config).read_text()), load_file(weights))
folder = Path(sys.argv[1], "summaries")
(folder / "1").mkdir(parents=True, exist_ok=True)
(folder / "1/model.onnx").write_bytes(model.SerializeToString())
shutil.copyfile(tokenizer, folder / "1/tokenizer.json")
settings = {"parameters": {"extra": {"pipeline": PIPELINE, "log_requests": True}}}
(folder / "model-settings.json").write_text(json.dumps(settings, indent=2))
