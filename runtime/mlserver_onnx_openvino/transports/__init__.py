"""HTTP and gRPC. A transport reads bytes, calls a codec and a model's handle, and
writes bytes.
"""
