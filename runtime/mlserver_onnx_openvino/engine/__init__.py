"""Arrays in, arrays out: sessions, guards, lanes and batching."""
