"""Makes other forms of a model's graphs: fused, or in INT8.

The work is done in a child process, which can be ended and may crash.
"""
