"""Finds the models and versions in a folder, and follows its changes."""
