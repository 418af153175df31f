"""Put all-MiniLM-L6-v2, behind the embedding pipeline, in MODELS/embeddings."""

import json
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

# sentence-transformers cuts this model's texts at 256 tokens.
PIPELINE = {"type": "text_embedding", "max_length": 256}
SETTINGS = {"max_batch_size": 32, "parameters": {"extra": {"pipeline": PIPELINE}}}

names = ("tokenizer.json", "onnx/model.onnx")
files = [hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in names]
folder = Path(sys.argv[1], "embeddings")
(folder / "1").mkdir(parents=True, exist_ok=True)
for file in files:
    shutil.copyfile(file, folder / "1" / Path(file).name)
(folder / "model-settings.json").write_text(json.dumps(SETTINGS, indent=2))
