"""Finding models and versions in a folder, and following its changes."""
