"""Reads a Hugging Face folder's files, as its libraries would read them.

Whatever they declare that we cannot reproduce exactly is a `LoadError`.
"""
