"""Extra processes that take requests on the server's REST and gRPC ports.

MLServer's process, the main process, is the first front end and supervises the others.
Only it loads models and accepts connections, which it hands to the front ends in turn.
Another front end answers inference on our models, and relays everything else to the
main process.
"""
