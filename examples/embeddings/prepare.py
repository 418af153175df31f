"""Download all-MiniLM-L6-v2 to MODELS/embeddings. Its own files say how to serve it."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

folder = Path(sys.argv[1], "embeddings")
# The graph comes last, as a server loads a folder once it has one.
snapshot_download(
    "sentence-transformers/all-MiniLM-L6-v2", local_dir=folder, allow_patterns="*.json"
)
hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=folder)
