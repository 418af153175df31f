"""Verifies an export that generates text: one model in up to three graphs."""
