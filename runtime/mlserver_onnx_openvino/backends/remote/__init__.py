"""Calls to a model in another process: its own, or one of MLServer's workers."""
