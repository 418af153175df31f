"""How a model writes tool calls: learnt from its template, and read as they grow."""
