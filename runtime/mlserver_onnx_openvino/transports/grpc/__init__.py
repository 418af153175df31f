"""Our part of MLServer's gRPC port."""
