//! dinfer's data plane: the whole path of an inference, from a client's socket to a workload and back.
//!
//! Python gives it tables (plans, routes, signatures, limits), and reads counters and events from it. It knows
//! no operator, no model format and no Ray.

pub mod error;
pub mod execution;
pub mod gateway;
pub mod log;
pub mod proto;
#[cfg(feature = "python")]
mod python;
pub mod server;
pub mod tasks;
pub mod tensor;
pub mod transport;
pub mod wording;
