"""Reads a model's settings and the files beside it, each into a typed object."""
