"""A child process at each load: prepares a graph and tries it on both providers.

Only this package imports `onnx`, so the server never holds a parsed model.
"""
