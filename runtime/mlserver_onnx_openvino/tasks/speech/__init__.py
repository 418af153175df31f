"""Whisper's way from an audio file to a transcript."""
