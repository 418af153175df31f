"""Chat templates, tool calls, reasoning, and the grammars that enforce schemas."""
