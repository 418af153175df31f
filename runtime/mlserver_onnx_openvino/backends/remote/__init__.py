"""Calls to a model in another process."""
