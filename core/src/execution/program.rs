//! A workload that answers its requests itself, as a Python model does.

use std::sync::Arc;
use std::time::Duration;

use super::caller::Caller;
use super::host::Exchange;
use crate::error::Result;
use crate::tensor::Name;

/// It may answer a request after it has returned, or in parts, and it may call other models.
pub trait Program: Send + Sync {
    /// An error fails those of the requests that have not ended. It is entered again before it has returned only
    /// while it waits for a call, and only for a request that may lead back from there.
    fn execute(&self, requests: &[Arc<Exchange>]) -> Result<()>;
}

/// Which requests a program is given together, and where.
#[derive(Clone, Default)]
pub struct Schedule {
    /// With 0, each comes alone.
    pub most_rows: usize,
    pub delay: Duration,
    /// Numbers of rows that end the delay.
    pub preferred: Vec<usize>,
    /// The inputs whose rows need not have the same shape.
    pub ragged: Vec<Name>,
    /// How many sequences it may have at once, or 0 for any number.
    pub slots: usize,
    /// The thread that it runs on, unless that is waiting for a call.
    pub thread: Option<Arc<Caller>>,
}
