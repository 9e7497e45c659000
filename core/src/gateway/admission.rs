//! Bounds what a gateway takes on, so that an overload is refused at once and the rest is served in time.
//!
//! Half of the queue is kept for the models in equal shares, and they compete for the other half. So a model
//! that is overloaded, or has lost its workers, never takes another's place.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result};
use crate::tensor::Name;

const SAMPLES: usize = 16;
/// A request is taken only if it should need less than this share of its deadline, since waits vary.
const SHARE_OF_DEADLINE: f64 = 0.7;

/// Requests, and the bytes of their inputs.
type Load = [usize; 2];

#[derive(Default)]
struct Queue {
    load: Load,
    /// How long the latest requests took for each place that they had in it.
    samples: VecDeque<Duration>,
    latest_answer: Option<Instant>,
}

pub struct Ticket {
    model: Name,
    bytes: usize,
    /// How many requests' worth of time it can expect to take.
    place: usize,
    at_once: usize,
    since: Instant,
}

pub struct Admission {
    limits: Load,
    models: usize,
    queues: FxHashMap<Name, Queue>,
    /// What the models have beyond their shares, all together.
    borrowed: Load,
    pub requests: usize,
    pub refused: u64,
}

impl Admission {
    pub fn new(max_requests: usize, max_bytes: usize) -> Self {
        let limits = [max_requests, max_bytes];
        Self { limits, models: 1, queues: FxHashMap::default(), borrowed: [0; 2], requests: 0, refused: 0 }
    }

    pub fn share_among(&mut self, models: &[Name]) {
        self.models = models.len().max(1);
        let offered: FxHashSet<_> = models.iter().collect();
        self.queues.retain(|name, queue| queue.load[0] > 0 || offered.contains(name));
        let beyond = |kind| self.queues.values().map(|queue| self.beyond_share(queue.load)[kind]).sum();
        self.borrowed = [beyond(0), beyond(1)];
    }

    /// `at_once` is how many of the model's requests can make progress together.
    pub fn enter(
        &mut self,
        model: &Name,
        bytes: usize,
        at_once: usize,
        deadline: Option<Instant>,
        now: Instant,
    ) -> Result<Ticket> {
        let queue = self.queues.get(model);
        let before = queue.map_or([0; 2], |queue| queue.load);
        let (after, ahead) = ([before[0] + 1, before[1] + bytes], before[0]);
        let is_over = |kind: usize| {
            let more = self.beyond_share(after)[kind] - self.beyond_share(before)[kind];
            let common = self.limits[kind].saturating_sub(self.models * self.share()[kind]);
            more > 0 && self.borrowed[kind] + more > common
        };
        let reason = if is_over(0) {
            Some(format!("it has its limit of {} requests", self.limits[0]))
        } else if is_over(1) && self.requests > 0 {
            Some(format!("its requests would hold over its limit of {} bytes", self.limits[1]))
        } else {
            // Run in order, a long queue would spend all its time on requests that are about to expire.
            let wait = deadline
                .filter(|_| ahead >= 2 * at_once)
                .and_then(|end| Some((queue?.expected_wait()?, end - now)));
            let late = wait.filter(|(wait, left)| *wait > left.mul_f64(SHARE_OF_DEADLINE));
            late.map(|(wait, _)| {
                format!("the wait would be about {:.3} s, too near the deadline", wait.as_secs_f64())
            })
        };
        if let Some(reason) = reason {
            self.refused += 1;
            return Err(Error::limit(format!("The server is overloaded: {reason}. Try again later.")));
        }
        self.set_load(model, before, after);
        Ok(Ticket { model: model.clone(), bytes, place: (ahead + 1).max(at_once), at_once, since: now })
    }

    /// It has a `compute` time if it was answered at the first attempt, so that its time tells of the queue.
    pub fn leave(&mut self, ticket: &Ticket, compute: Option<Duration>, now: Instant) {
        let before = self.queues[&ticket.model].load;
        let queue = self.set_load(&ticket.model, before, [before[0] - 1, before[1] - ticket.bytes]);
        let Some(compute) = compute else { return };
        // All that waited behind one long run took long. Only the pause before the first of them tells of that.
        let pause = now - queue.latest_answer.replace(now).unwrap_or(ticket.since);
        let pace = pause.max(compute / ticket.at_once.max(1) as u32);
        queue.samples.push_front(pace.min((now - ticket.since) / ticket.place as u32));
        queue.samples.truncate(SAMPLES);
    }

    fn set_load(&mut self, model: &Name, before: Load, after: Load) -> &mut Queue {
        let (old, new) = (self.beyond_share(before), self.beyond_share(after));
        self.borrowed = [0, 1].map(|kind| self.borrowed[kind] + new[kind] - old[kind]);
        self.requests = self.requests + after[0] - before[0];
        let queue = self.queues.entry(model.clone()).or_default();
        queue.load = after;
        queue
    }

    fn share(&self) -> Load {
        self.limits.map(|limit| (limit / (2 * self.models)).max(1))
    }

    fn beyond_share(&self, load: Load) -> Load {
        [0, 1].map(|kind| load[kind].saturating_sub(self.share()[kind]))
    }
}

impl Queue {
    fn expected_wait(&self) -> Option<Duration> {
        let mut samples: [Duration; SAMPLES] = Vec::from(self.samples.clone()).try_into().ok()?;
        samples.sort_unstable();
        Some(samples[(SAMPLES - 1) / 2] * (self.load[0] + 1) as u32)
    }
}
