"""The transports, and the one path that all their requests take to a model."""
