"""Child processes, and calls between processes. It knows nothing of models."""
