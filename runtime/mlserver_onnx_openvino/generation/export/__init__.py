"""Prepares and verifies the graphs of a generator. This runs only during a load."""
