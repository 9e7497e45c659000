//! Execution, written once for a server and for a model in the caller's process.
//!
//! An [`executor::Executor`] sees a job through its attempts. For each, its driver sends every partition the
//! inputs that it needs. A [`host::Host`] joins a partition's inputs, runs its workload, and sends the outputs
//! along the request's route or back to the driver. They meet only through [`message::Links`].

pub mod caller;
mod driver;
pub mod executor;
pub mod host;
pub mod lane;
pub mod message;
mod parts;
pub mod plan;
pub mod program;
pub mod quarantine;
pub mod retry;
pub mod router;
pub mod sequences;
pub mod span;
pub mod threads;
pub mod workload;
