//! What a host runs.

use std::any::Any;
use std::time::Instant;

use super::plan::Destination;
use crate::error::Result;
use crate::tensor::{Name, Values};

/// What one partition keeps of one sequence. Only its workload knows what that is.
pub type Memory = Box<dyn Any + Send>;

/// A compiled partition. It may call other models, by running jobs in `Caller::block_on` on the thread of its
/// run. It may then be entered again during such a call, by a request that another workload is waiting for.
pub trait Workload: Send + Sync {
    fn run(&self, inputs: Values, run: &mut Run<'_>) -> Result<Values>;
}

/// One run's surroundings.
pub struct Run<'a> {
    /// None outside a sequence. At its start there is no memory yet.
    pub memory: Option<&'a mut Option<Memory>>,
    /// If there is one, the workload is to time its layers.
    pub timing: Option<Timing>,
}

pub struct Timing {
    /// Of the run itself, without what the engine's profiler did before and after.
    pub start: Instant,
    pub end: Instant,
    pub layers: Vec<LayerTime>,
}

pub struct LayerTime {
    pub name: String,
    pub op: String,
    pub start: Instant,
    pub end: Instant,
}

/// A workload's place in its plan.
#[derive(Clone, Debug, Default)]
pub struct PartitionSpec {
    pub model: Name,
    pub plan_id: Name,
    pub index: u32,
    pub inputs: usize,
    /// The inputs that other partitions compute.
    pub boundary: Vec<Name>,
    pub destinations: Vec<Destination>,
    /// The model's outputs among its own.
    pub results: Vec<Name>,
    pub keeps_state: bool,
}

impl PartitionSpec {
    /// Every partition leads to one that reports, so a request ends only when all have run.
    pub fn reports(&self) -> bool {
        !self.results.is_empty() || self.destinations.is_empty()
    }
}
