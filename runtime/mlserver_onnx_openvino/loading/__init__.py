"""Loads a folder into a `ModelSpec` and a backend, and decides the model's kind."""
