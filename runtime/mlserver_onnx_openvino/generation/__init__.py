"""The generation engine, which takes token ids and gives token ids.

`text` and `chat` build on it, and `export` prepares its graphs during a load.
"""
