//! The gateway and its ports. Every random test is seeded, so a failure comes again.

mod access;
mod admission;
mod batching;
mod budgets;
mod calls;
mod classification;
mod compression;
mod ensembles;
mod frames;
mod fuzz;
mod json;
mod pipelines;
mod ports;
mod programs;
mod protobuf;
mod regions;
mod sampling;
mod support;
