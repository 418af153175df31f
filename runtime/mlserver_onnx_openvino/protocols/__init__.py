"""Wire messages to arrays and back, with no I/O."""
