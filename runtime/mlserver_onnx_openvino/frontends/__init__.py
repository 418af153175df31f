"""Further processes that take requests on the server's REST and gRPC ports.

MLServer's process is the first front end, and the supervisor of the others. It alone
loads models and accepts connections, which it deals out in turn. A further front end
answers inference on our models, and relays all else to the supervisor.
"""
