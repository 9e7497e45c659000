//! A gateway's part in an inference: it checks the request, admits it, batches it, and writes the answer.
//!
//! gRPC, its stream and REST each parse into the same [`request::Request`], so all meet the same checks.

pub mod admission;
mod admitting;
pub mod batching;
mod calls;
mod classification;
pub mod controls;
pub mod ensemble;
pub mod generate;
pub mod grpc;
pub mod inference;
mod inputs;
pub mod json;
pub mod models;
pub mod openai;
mod outputs;
pub mod protobuf;
pub mod regions;
pub mod request;
pub mod rest;
pub mod sampling;
pub mod statistics;
mod trial;
