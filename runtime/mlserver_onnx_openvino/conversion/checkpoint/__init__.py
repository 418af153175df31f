"""Builds a fused decoder straight from a checkpoint's safetensors, without PyTorch."""
