"""Attaches to the running MLServer. The only code that touches its private names."""
