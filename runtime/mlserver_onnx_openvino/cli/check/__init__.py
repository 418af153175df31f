"""The `check` command: how a model would be served, and how fast."""
