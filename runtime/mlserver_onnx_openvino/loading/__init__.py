"""From a folder to a `ModelSpec` and a backend. It decides what kind a model is."""
