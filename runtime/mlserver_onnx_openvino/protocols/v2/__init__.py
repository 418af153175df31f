"""The V2 inference protocol over REST and gRPC, with Triton's extensions."""
