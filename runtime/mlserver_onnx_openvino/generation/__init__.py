"""Generates text: prompts, the scheduler, the KV cache, the decoder and sampling."""
