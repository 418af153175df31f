"""Finds from a graph where a provider could go wrong, and guards those places."""
