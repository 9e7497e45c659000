"""gRPC's server side over HTTP/2, on the event loop alone.

grpcio hands each call between three threads and copies each message twice, which costs a gateway more than
all the rest of its work. This takes grpcio's handlers, and reads a message straight into its own buffer.
"""

from dinfer.wire.http2.server import Server

__all__ = ["Server"]
