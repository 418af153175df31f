"""`ModelHandle`, with its admission, memory budget and metrics."""
