//! When a failure is tried again.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Code, Error, Kind};

const MAX_TRANSIENT_ATTEMPTS: u32 = 6;
const TRIAL_LOSSES: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Retry {
    /// A step of a sequence, a batch, or a job whose caller is itself retried.
    #[default]
    Never,
    /// Only a backend's transient errors, where nobody would replace a lost host.
    Transient,
    /// Those too, and one lost worker: the job may be what kills them.
    Trial,
    /// Transient errors within the budget, and lost workers until the deadline.
    Served,
}

/// One job's failures so far.
pub struct Failures {
    policy: Retry,
    transient: u32,
    lost: u32,
}

impl Failures {
    pub fn new(policy: Retry) -> Self {
        Self { policy, transient: 0, lost: 0 }
    }

    /// How long to wait before the next attempt, if there is to be one.
    pub fn pause_after(&mut self, error: &Error, budget: &Budget) -> Option<Duration> {
        let again = match (error.code, error.kind) {
            (Code::Unavailable, Kind::Busy) => return Some(Duration::ZERO),
            (_, Kind::Answered | Kind::Unfetched) => false,
            _ if self.policy == Retry::Never => false,
            (Code::Unavailable, Kind::Transient) => {
                self.transient += 1;
                self.transient < MAX_TRANSIENT_ATTEMPTS && (self.policy != Retry::Served || budget.spend())
            }
            (Code::Unavailable, _) => {
                self.lost += 1;
                self.policy == Retry::Served || (self.policy == Retry::Trial && self.lost < TRIAL_LOSSES)
            }
            _ => false,
        };
        // The first retry is immediate, since it goes elsewhere if it can.
        again.then(|| match self.transient + self.lost {
            1 => Duration::ZERO,
            failures => Duration::from_millis((5 << failures.min(7)).min(500)),
        })
    }
}

/// Keeps retries from multiplying the load on a backend that is already failing.
pub struct Budget(Mutex<(f64, Instant)>);

const BURST: f64 = 100.0;
const PER_SECOND: f64 = 10.0;

impl Default for Budget {
    fn default() -> Self {
        Self(Mutex::new((BURST, Instant::now())))
    }
}

impl Budget {
    pub fn succeeded(&self) {
        let (tokens, _) = &mut *self.0.lock();
        *tokens = BURST.min(*tokens + 1.0);
    }

    fn spend(&self) -> bool {
        let ((tokens, refilled), now) = (&mut *self.0.lock(), Instant::now());
        *tokens = BURST.min(*tokens + (now - *refilled).as_secs_f64() * PER_SECOND);
        *refilled = now;
        let has_one = *tokens >= 1.0;
        *tokens -= f64::from(has_one);
        has_one
    }
}
