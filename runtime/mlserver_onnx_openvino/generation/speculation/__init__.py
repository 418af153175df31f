"""Speculative decoding: cheap guesses at the next tokens, which one step checks."""
