"""Prepares a model's graph and compares both providers on it, in a child process.

The server imports only `request`. The other modules import `onnx` and run in the
child, so the server never holds a parsed model.
"""
