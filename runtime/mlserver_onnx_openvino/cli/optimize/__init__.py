"""The `optimize` command: a faster version of a model that still agrees with it."""
