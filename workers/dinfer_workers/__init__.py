"""What runs on a worker: the gRPC service, its Ray actor and the built-in backends."""
