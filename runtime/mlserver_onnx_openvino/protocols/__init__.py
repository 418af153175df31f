"""Bytes and V2 messages to arrays, and back. No I/O."""
