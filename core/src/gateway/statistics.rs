//! What one version of a model has done so far.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use crate::error::{Code, Error, Kind};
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

/// How many seconds of outcomes are kept.
const RECENT_SECONDS: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Answered,
    /// The server's or the model's.
    Fault,
    /// The client's.
    Mistake,
}

impl Outcome {
    fn of(error: &Error) -> Self {
        use Code::*;
        match error.code {
            _ if error.kind == Kind::TooLarge => Self::Mistake,
            Cancelled | InvalidArgument | NotFound | AlreadyExists | PermissionDenied | Unimplemented
            | Unauthenticated => Self::Mistake,
            Unknown | DeadlineExceeded | ResourceExhausted | FailedPrecondition | Internal | Unavailable => {
                Self::Fault
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct LastError {
    pub time: SystemTime,
    pub error: Error,
    /// Whether its request had passed the gateway's checks.
    pub was_admitted: bool,
}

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
    /// A client's mistake does not take the place of a recent fault.
    pub last_error: Option<LastError>,
    /// The count of each outcome, for each of the latest seconds that had a request.
    pub recent: VecDeque<(Instant, [u64; 3])>,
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
        self.count(Outcome::Answered);
    }

    pub fn failed(&mut self, error: &Error, was_admitted: bool, total: Duration) {
        *self.failures.entry(error.code).or_default() += 1;
        self.failure_ns += total.as_nanos() as u64;
        let outcome = Outcome::of(error);
        let is_recent_fault = |last: &LastError| {
            Outcome::of(&last.error) == Outcome::Fault
                && last.time.elapsed().is_ok_and(|age| age.as_secs() < RECENT_SECONDS as u64)
        };
        if outcome == Outcome::Fault || !self.last_error.as_ref().is_some_and(is_recent_fault) {
            let error = Error { cause: None, ..error.clone() };
            self.last_error = Some(LastError { time: SystemTime::now(), error, was_admitted });
        }
        self.count(outcome);
    }

    /// The requests that were answered within this time, the faults and the clients' mistakes.
    pub fn lately(&self, window: Duration) -> [u64; 3] {
        let within = self.recent.iter().filter(|(start, _)| start.elapsed() < window);
        within.fold([0; 3], |sums, (_, counts)| std::array::from_fn(|each| sums[each] + counts[each]))
    }

    fn count(&mut self, outcome: Outcome) {
        let now = Instant::now();
        self.last_request = Some(SystemTime::now());
        if self.recent.front().is_none_or(|(start, _)| (now - *start).as_secs() > 0) {
            self.recent.truncate(RECENT_SECONDS - 1);
            self.recent.push_front((now, [0; 3]));
        }
        self.recent[0].1[outcome as usize] += 1;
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
