"""Backends, which run a model's requests in this process or in others."""
