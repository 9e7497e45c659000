//! A lane: runs that take turns, and the queue of those that wait for one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A run is long once it has lasted this long, and this many times as long as is typical.
const LONG: Duration = Duration::from_millis(100);
const LONG_FACTOR: u32 = 10;

pub struct Lane<T> {
    turns: usize,
    /// When each turn that is taken began.
    taken: Vec<Instant>,
    /// By priority and arrival.
    queue: BTreeMap<(u64, u64), T>,
    arrivals: u64,
    typical: Option<Duration>,
}

impl<T> Lane<T> {
    pub fn new(turns: usize) -> Self {
        Self { turns, taken: Vec::new(), queue: BTreeMap::new(), arrivals: 0, typical: None }
    }

    /// Priority 1 goes first, and 0 last.
    pub fn push(&mut self, run: T, priority: u64) {
        self.arrivals += 1;
        self.queue.insert((priority.wrapping_sub(1), self.arrivals), run);
    }

    /// The next run, if there is a turn for it.
    pub fn start(&mut self, now: Instant) -> Option<T> {
        let (_, run) = (self.taken.len() < self.turns).then(|| self.queue.pop_first())??;
        self.taken.push(now);
        Some(run)
    }

    /// Frees the turn that began then. One outlier hardly moves what is typical.
    pub fn finish(&mut self, began: Instant, run_time: Option<Duration>) {
        if let Some(place) = self.taken.iter().position(|taken| *taken == began) {
            self.taken.swap_remove(place);
        }
        if let Some(time) = run_time {
            let smoothed = |typical: Duration| (7 * typical + time.min(2 * typical)) / 8;
            self.typical = Some(self.typical.map_or(time, smoothed));
        }
    }

    /// Whether every turn is taken by a long run.
    pub fn is_blocked(&self, now: Instant) -> bool {
        let long = LONG.max(LONG_FACTOR * self.typical.unwrap_or_default());
        self.taken.len() == self.turns && self.taken.iter().all(|began| now - *began > long)
    }

    pub fn remove_where(&mut self, mut is_due: impl FnMut(&T) -> bool) -> Vec<T> {
        let due: Vec<_> = self.queue.iter().filter(|(_, run)| is_due(run)).map(|(key, _)| *key).collect();
        due.iter().filter_map(|key| self.queue.remove(key)).collect()
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &T> {
        self.queue.values()
    }

    pub fn is_unused(&self) -> bool {
        self.taken.is_empty() && self.queue.is_empty()
    }
}
