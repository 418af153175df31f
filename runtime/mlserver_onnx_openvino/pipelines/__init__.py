"""Pre- and post-processing around a graph, arrays to arrays."""
