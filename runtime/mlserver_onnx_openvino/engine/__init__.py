"""ONNX Runtime sessions, the guards around them, and a single run of a model."""
