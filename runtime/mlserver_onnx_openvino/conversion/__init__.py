"""Converts a model's graphs: fuses their operators, or quantises them.

The work is done in a child process, which can be ended and may crash.
"""
