"""Decides whether requests may share a run."""
