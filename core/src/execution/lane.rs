//! A lane: runs that take turns, and the queue of those that wait for one.
//!
//! A run that waits for another model lends its turn meanwhile, since that model may need this lane. Only nested
//! runs, which are those that some workload waits for, may borrow a turn.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

/// A run is long once it has lasted this long, and this many times as long as is typical.
const LONG: Duration = Duration::from_millis(100);
const LONG_FACTOR: u32 = 10;

/// A run's place in the queue: nested runs first, and then by priority and arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    is_outermost: bool,
    rank: u64,
    arrival: u64,
}

pub struct Lane<T> {
    turns: usize,
    /// When each turn that is taken began.
    taken: Vec<Instant>,
    /// How many of those are lent.
    lent: usize,
    /// The lenders that wait to have theirs back.
    reclaiming: VecDeque<oneshot::Sender<()>>,
    queue: BTreeMap<Place, T>,
    arrivals: u64,
    typical: Option<Duration>,
}

impl<T> Lane<T> {
    pub fn new(turns: usize) -> Self {
        let (taken, reclaiming, queue) = Default::default();
        Self { turns, taken, lent: 0, reclaiming, queue, arrivals: 0, typical: None }
    }

    /// Priority 1 goes first, and 0 last.
    pub fn push(&mut self, run: T, priority: u64, is_nested: bool) -> Place {
        self.arrivals += 1;
        let place =
            Place { is_outermost: !is_nested, rank: priority.wrapping_sub(1), arrival: self.arrivals };
        self.queue.insert(place, run);
        place
    }

    /// The next run, if there is a turn for it.
    pub fn start(&mut self, now: Instant) -> Option<T> {
        let first = self.queue.first_entry()?;
        let open = if first.key().is_outermost { self.turns } else { self.turns + self.lent };
        let run = (self.taken.len() < open).then(|| first.remove())?;
        self.taken.push(now);
        Some(run)
    }

    /// Frees the turn that began then. One outlier hardly moves what is typical.
    pub fn finish(&mut self, began: Instant, run_time: Option<Duration>) {
        if let Some(place) = self.taken.iter().position(|taken| *taken == began) {
            self.taken.swap_remove(place);
        }
        self.give_back();
        if let Some(time) = run_time {
            let smoothed = |typical: Duration| (7 * typical + time.min(2 * typical)) / 8;
            self.typical = Some(self.typical.map_or(time, smoothed));
        }
    }

    pub fn lend(&mut self) {
        self.lent += 1;
        self.give_back();
    }

    /// For a lender that goes on at once, beside any borrower.
    pub fn recall(&mut self) {
        self.lent -= 1;
    }

    /// The lender is told when it has its turn again.
    pub fn reclaim(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.reclaiming.push_back(sender);
        self.give_back();
        receiver
    }

    fn give_back(&mut self) {
        if self.taken.len() < self.turns + self.lent
            && let Some(lender) = self.reclaiming.pop_front()
        {
            self.lent -= 1;
            let _ = lender.send(());
        }
    }

    /// Whether every turn is taken by a long run.
    pub fn is_blocked(&self, now: Instant) -> bool {
        let long = LONG.max(LONG_FACTOR * self.typical.unwrap_or_default());
        self.taken.len() >= self.turns && self.taken.iter().all(|began| now - *began > long)
    }

    pub fn holds(&self, place: Place) -> bool {
        self.queue.contains_key(&place)
    }

    pub fn remove(&mut self, place: Place) -> Option<T> {
        self.queue.remove(&place)
    }

    pub fn remove_where(&mut self, mut is_due: impl FnMut(&T) -> bool) -> Vec<T> {
        let due: Vec<_> = self.queue.iter().filter(|(_, run)| is_due(run)).map(|(key, _)| *key).collect();
        due.iter().filter_map(|key| self.queue.remove(key)).collect()
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = (&Place, &T)> {
        self.queue.iter()
    }

    pub fn is_unused(&self) -> bool {
        self.taken.is_empty() && self.queue.is_empty() && self.lent == 0
    }
}
