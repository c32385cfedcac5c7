"""The gRPC face of the server, and who may use it."""
