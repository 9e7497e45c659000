"""What Ray Serve's proxy and replicas import, to speak the protocol and to stay on loopback."""

from typing import Any

import grpc

_CALLS = ("ServerMetadata", "ModelMetadata", "ModelConfig", "ModelInfer")  # all that perf_analyzer needs


def add_service(servicer: Any, server: grpc.aio.Server) -> None:
    """With no deserializer the proxy passes a request's bytes on, and only the replica parses them."""
    handlers = {name: grpc.unary_unary_rpc_method_handler(getattr(servicer, name)) for name in _CALLS}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
    server.add_generic_rpc_handlers((service,))


def listen_on_loopback() -> None:
    """Serve binds its gRPC servers to every interface, and has no setting against it."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port
    Server.add_insecure_port = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
