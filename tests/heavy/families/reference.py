"""Runs in an environment with transformers: saves a random model of each family.

Each folder also gets `reference.npz`, with tokens and transformers' logits for them.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

LENGTH = 4500
SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 3, 24).tolist(),
    "long_factor": np.linspace(1, 40, 24).tolist(),
}
CASES = {
    "llama": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5, "head_dim": 64}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama-dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "smollm3": ("smollm3", {}),
    "mistral": ("mistral", {"sliding_window": 300}),
    "mistral-full": ("mistral", {"sliding_window": None, "head_dim": 48}),
    "qwen2": ("qwen2", {"sliding_window": 100}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN, "rope_theta": 1e6}),
    "qwen2-sliding": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 3},
    ),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 48,
            "sliding_window": 500,
            "query_pre_attn_scalar": 20,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 48,
            "sliding_window": 512,
            "query_pre_attn_scalar": 48,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "phi3": ("phi3", {"sliding_window": 2047}),
    "phi4": (
        "phi3",
        {
            "hidden_size": 256,
            "partial_rotary_factor": 0.75,
            "rope_scaling": LONG_ROPE,
            "original_max_position_embeddings": 4608,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        },
    ),
}


def save(folder, number, model_type, options):
    torch.manual_seed(number)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The usual start has norms of 1 and biases of 0, which would hide a mistake.
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(0, weight.shape[1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight) * (0.3 if "bias" in name else 0.2))
    dtype = (torch.bfloat16, torch.float16, torch.float32)[number % 3]
    shard_size = "400KB" if number % 2 else "1GB"
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    # Only this attention applies Gemma 2's soft cap.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.randint(256, (1, LENGTH))
    logits = model(tokens, use_cache=False).logits[0].numpy()
    np.savez(folder / "reference.npz", tokens=tokens[0].numpy(), logits=logits)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for number, (name, case) in enumerate(CASES.items()):
        save(Path(sys.argv[1], name), number, *case)
