"""Verifies a Piper voice, and gives it our convolution."""
