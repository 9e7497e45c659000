//! Ports: their sockets, TLS and tokens, gRPC over HTTP/2, and HTTP/1.1.

pub mod access;
pub mod budget;
pub mod compression;
pub mod grpc;
pub mod http;
pub mod listener;
pub mod tls;
