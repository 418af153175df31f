"""Rewrites a decoder with ONNX Runtime's fused operators, by patterns in its graph."""
