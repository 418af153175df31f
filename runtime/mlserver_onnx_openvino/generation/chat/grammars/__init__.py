"""Holds an answer to a JSON schema, or to the schemas of tools.

A schema can overflow llguidance's stack, or keep it or the validator busy for minutes,
and neither can be interrupted. So each request's grammar has a process of its own.
"""
