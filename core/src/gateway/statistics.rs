//! What one version of a model has done so far.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use crate::error::Code;
use crate::execution::message::Times;

/// From 0.25 ms to 50 s, in steps of 1, 2.5 and 5.
pub const LATENCY_BOUNDS_NS: [u64; 17] = {
    let (mut bounds, mut place) = ([0; 17], 0);
    while place < bounds.len() {
        bounds[place] = [100_000, 250_000, 500_000][(place + 1) % 3] * 10u64.pow((place as u32 + 1) / 3);
        place += 1;
    }
    bounds
};

#[derive(Clone, Debug, Default)]
pub struct Statistics {
    pub successes: u64,
    pub rows: u64,
    pub success_ns: u64,
    pub queue_ns: u64,
    pub compute_ns: u64,
    pub input_ns: u64,
    pub output_ns: u64,
    /// The successes up to each bound and over the one before, and then those over them all.
    pub latencies: [u64; LATENCY_BOUNDS_NS.len() + 1],
    pub failures: HashMap<Code, u64>,
    pub failure_ns: u64,
    /// By batch size: how many runs there were, and what they took.
    pub runs: BTreeMap<usize, (u64, u64)>,
    /// For each step of an ensemble: how often it has answered, and what that took.
    pub steps: Vec<(u64, u64)>,
    pub last_request: Option<SystemTime>,
}

impl Statistics {
    pub fn succeeded(
        &mut self,
        rows: usize,
        times: Times,
        total: Duration,
        input: Duration,
        output: Duration,
    ) {
        let total_ns = total.as_nanos() as u64;
        self.successes += 1;
        self.rows = self.rows.saturating_add(rows as u64);
        self.success_ns += total_ns;
        self.latencies[LATENCY_BOUNDS_NS.partition_point(|bound| *bound < total_ns)] += 1;
        self.queue_ns += times.queue_ns;
        self.compute_ns += times.compute_ns;
        self.input_ns += input.as_nanos() as u64;
        self.output_ns += output.as_nanos() as u64;
        self.last_request = Some(SystemTime::now());
    }

    pub fn failed(&mut self, code: Code, total: Duration) {
        *self.failures.entry(code).or_default() += 1;
        self.failure_ns += total.as_nanos() as u64;
        self.last_request = Some(SystemTime::now());
    }

    /// A program's batch is counted once, with its first request.
    pub fn ran(&mut self, rows: usize, times: Times) {
        if times.batch_rows != Some(0) {
            let (count, total_ns) =
                self.runs.entry(times.batch_rows.map_or(rows, |rows| rows as usize)).or_default();
            (*count, *total_ns) = (*count + 1, *total_ns + times.compute_ns);
        }
    }

    pub fn stepped(&mut self, step: usize, time: Duration) {
        self.steps.resize(self.steps.len().max(step + 1), (0, 0));
        let (count, total_ns) = &mut self.steps[step];
        (*count, *total_ns) = (*count + 1, *total_ns + time.as_nanos() as u64);
    }
}
