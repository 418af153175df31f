"""`text_generation`: prompts in and text out, for exports with a KV cache."""
