"""Reads, indexes and edits ONNX graphs, with their large weights left on disk.

Verification, the fusion of decoders and the converter all build on this package.
"""
