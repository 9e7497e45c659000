//! Ports: their sockets, TLS and tokens, gRPC over HTTP/2, and HTTP/1.1.

pub mod access;
pub mod budget;
pub mod compression;
pub mod events;
pub mod grpc;
pub mod http;
pub mod listener;
pub mod tls;

/// How long the rest of a refused request is still taken. A client or proxy that is cut off may lose the status.
const LINGER: std::time::Duration = std::time::Duration::from_secs(5);
