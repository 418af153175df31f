"""A user's own `Pipeline`, served as a task."""
