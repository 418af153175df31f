"""Transcribes audio files with Whisper."""
