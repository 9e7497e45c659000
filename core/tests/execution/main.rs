//! Execution and transport, with workloads written in Rust.

mod frames;
mod handles;
mod hosts;
mod lane;
mod mesh;
mod nested;
mod parts;
mod quarantine;
mod random_plans;
mod retry;
mod rig;
mod router;
mod sequences;
