"""Drives the graphs of an export that generates text, one token at a time."""
