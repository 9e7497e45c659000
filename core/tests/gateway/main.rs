//! The gateway and its ports. Every random test is seeded, so a failure comes again.

mod access;
mod admission;
mod batching;
mod budgets;
mod classification;
mod compression;
mod frames;
mod fuzz;
mod json;
mod ports;
mod protobuf;
mod regions;
mod sampling;
mod support;
