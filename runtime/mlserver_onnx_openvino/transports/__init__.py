"""HTTP and gRPC: read bytes, call a protocol and a model's handle, write bytes."""
