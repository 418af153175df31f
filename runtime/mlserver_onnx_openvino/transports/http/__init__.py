"""Our ASGI applications on MLServer's REST port."""
