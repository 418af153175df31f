"""V2's datatypes, tensors as bytes, and the `np_gzip` format, without MLServer.

The codec and the runtime both build on this package. It is apart from
`mlserver_np_gzip` because importing that one imports MLServer, which would add seconds
to the process that verifies each model. It is not part of the API for users.
"""
