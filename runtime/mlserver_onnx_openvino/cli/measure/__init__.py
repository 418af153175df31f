"""What `check` and `optimize` share: a model under load, as a server would run it."""
