"""Puts our own operators into a fused decoder."""
