"""Calls to a model that is loaded in another process of this server."""
