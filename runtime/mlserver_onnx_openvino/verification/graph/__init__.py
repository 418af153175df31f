"""Reads, indexes and edits ONNX graphs."""
