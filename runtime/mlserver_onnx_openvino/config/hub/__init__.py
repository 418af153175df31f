"""What a Hugging Face folder's own files say, as its libraries would read them.

Whatever they declare that we cannot reproduce exactly is a `LoadError`.
"""
