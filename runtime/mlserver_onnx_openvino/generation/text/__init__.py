"""Turns text requests into sequences for the engine, and their tokens into text."""
