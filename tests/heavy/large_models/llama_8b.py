"""Writes a checkpoint of Llama-3-8B's shape, with random weights, in shards."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from mlserver_onnx_openvino.conversion.checkpoint.families import parse_config
from mlserver_onnx_openvino.conversion.checkpoint.layout import weight_shapes
from tests.support import generators, hub

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
SHARD_BYTES = 4 << 30
# Drawing eight billion numbers would take minutes, so the tensors are cut from a pool.
# Its size is a prime, so that no two rows of a matrix are alike.
POOL = 67_108_859


def write(folder: Path) -> Path:
    folder.mkdir()
    generators.save_files(folder)
    hub.write(folder, config=CONFIG)
    random = np.random.default_rng(0)
    pool = (random.standard_normal(POOL, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    shapes = weight_shapes(parse_config(CONFIG))
    sizes = np.cumsum([2 * np.prod(shape) for shape in shapes.values()])
    files = {
        name: f"model-{size // SHARD_BYTES}.safetensors"
        for name, size in zip(shapes, sizes, strict=True)
    }

    def values(shape):
        if len(shape) == 1:
            return np.ones(shape, pool.dtype)
        return np.resize(np.roll(pool, random.integers(POOL)), shape)

    for file in sorted(set(files.values())):
        names = (name for name in shapes if files[name] == file)
        save_file({name: values(shapes[name]) for name in names}, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    return folder
