"""The fast server: ASGI over httptools for HTTP/1.1 and ngh2 for HTTP/2.

The two libraries do all parsing, framing and header compression. This package connects
them to sockets and to an ASGI application, and knows nothing of models or of gRPC.
"""
