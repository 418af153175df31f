"""`list` and `rm`: what this package keeps on disk."""
