"""Converts between wire messages and typed requests or replies, with no I/O."""
