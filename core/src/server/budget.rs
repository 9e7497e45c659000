//! Bounds on the bytes that clients can make a server hold, for each connection and in all.
//!
//! A request that does not fit is refused, since requests that waited for one another's memory could wait for
//! ever. Answers are bounded by back-pressure: a connection that does not take them starts no more requests.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::error::{Error, Result};
use crate::tensor::Name;

/// An answer of up to this size needs no room kept for it, so a small model never waits for a large one.
const SMALL_BYTES: usize = 64 << 10;
/// About what holds an answer while it waits, which may be far more than its own bytes.
const ANSWER_OVERHEAD: usize = 1 << 10;
/// It is large so that a message is seldom moved as it grows. What is reserved is not touched.
const RESERVE_FACTOR: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Of the requests that are being read, on one connection and on all.
    pub requests: [usize; 2],
    /// Of the answers that are expected or unsent, likewise.
    ///
    /// Answers may be larger than expected. They are refused once a connection has the second, or all have twice that.
    pub answers: [usize; 2],
}

impl Limits {
    pub fn with_requests_of(largest: usize) -> Self {
        Self { requests: [(1 << 30) + largest, (2 << 30) + largest], answers: [64 << 20, 1 << 30] }
    }
}

#[derive(Clone, Copy)]
enum Use {
    Request,
    Unsent,
}

type Counts = [AtomicUsize; 2];

pub struct Totals {
    limits: Limits,
    counts: Counts,
}

/// One connection's share.
pub struct Budget {
    totals: Arc<Totals>,
    counts: Counts,
    /// Each model's own, so that the runs of a slow one keep no room from another.
    expected: Mutex<FxHashMap<Name, Arc<Expected>>>,
    freed: Notify,
    has_had_sequence: AtomicBool,
    has_had_large_request: AtomicBool,
}

/// The answers that one connection expects of one model.
#[derive(Default)]
struct Expected {
    bytes: AtomicUsize,
    /// Room is given in order, or the later steps of a sequence could take all of it and wait for an earlier one.
    turn: tokio::sync::Mutex<()>,
}

/// It is kept for an answer until it is dropped.
pub struct Room {
    budget: Arc<Budget>,
    expected: Arc<Expected>,
    bytes: usize,
}

/// Its bytes count until it is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    purpose: Use,
    bytes: usize,
}

impl Totals {
    pub fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits, counts: Counts::default() })
    }

    pub fn open(self: &Arc<Self>) -> Arc<Budget> {
        Arc::new(Budget {
            totals: self.clone(),
            counts: Counts::default(),
            expected: Mutex::default(),
            freed: Notify::new(),
            has_had_sequence: AtomicBool::new(false),
            has_had_large_request: AtomicBool::new(false),
        })
    }
}

impl Budget {
    /// The connection then has no maximum age, since the next might lead to a gateway that lacks its sequences.
    ///
    /// That lasts beyond their ends, or the first step of another could cross the GOAWAY.
    pub fn note_sequence(&self) {
        self.has_had_sequence.store(true, SeqCst);
    }

    pub(super) fn note_large_request(&self) {
        self.has_had_large_request.store(true, SeqCst);
    }

    /// Whether there has been one since this was last asked.
    pub(super) fn take_large_request(&self) -> bool {
        self.has_had_large_request.swap(false, SeqCst)
    }

    pub(super) fn has_had_sequence(&self) -> bool {
        self.has_had_sequence.load(SeqCst)
    }

    /// It is empty at first, and grows as the request comes.
    pub fn for_request(self: &Arc<Self>) -> Charge {
        self.charge(Use::Request, 0)
    }

    /// Waits until the connection has room for a model's answer. One answer always fits.
    ///
    /// `size` is asked again after each wait, since the answers that came meanwhile tell of it.
    pub async fn room_for(self: &Arc<Self>, model: &Name, size: impl Fn() -> usize) -> Option<Room> {
        if size() <= SMALL_BYTES {
            self.caught_up().await;
            return None;
        }
        let expected = self.expected.lock().entry(model.clone()).or_default().clone();
        let _turn = expected.turn.lock().await;
        self.until(|| self.fits(expected.bytes.load(SeqCst), size())).await;
        let bytes = size();
        expected.bytes.fetch_add(bytes, SeqCst);
        Some(Room { budget: self.clone(), expected: expected.clone(), bytes })
    }

    /// Waits while the connection is over its limit of unsent answers.
    pub async fn caught_up(&self) {
        self.until(|| self.fits(0, 0)).await;
    }

    fn fits(&self, kept: usize, more: usize) -> bool {
        let ([own, all], [most, most_in_all]) = (self.held(Use::Unsent), self.totals.limits.answers);
        own + kept == 0 || (own + kept + more <= most && all <= most_in_all)
    }

    async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let freed = pin!(self.freed.notified());
            if condition() {
                return;
            }
            freed.await;
        }
    }

    /// What to expect of each answer, for only so many to be under way at once.
    pub fn share_of(&self, answers: usize) -> usize {
        self.totals.limits.answers[0] / answers
    }

    /// For an answer that is ready. A small one is never refused to a connection that takes its answers.
    pub fn for_answer(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let ([own, all], most) = (self.held(Use::Unsent), self.totals.limits.answers[1]);
        if own + bytes > SMALL_BYTES && (own > most || all > 2 * most) {
            let (whose, most) = if own > most { ("This connection's", most) } else { ("All", 2 * most) };
            return Err(Error::limit(format!(
                "{whose} calls have over {most} bytes of answers that their clients have not read."
            )));
        }
        Ok(self.charge(Use::Unsent, bytes + ANSWER_OVERHEAD))
    }

    fn held(&self, purpose: Use) -> [usize; 2] {
        [&self.counts, &self.totals.counts].map(|counts| counts[purpose as usize].load(SeqCst))
    }

    fn charge(self: &Arc<Self>, purpose: Use, bytes: usize) -> Charge {
        let mut charge = Charge { budget: self.clone(), purpose, bytes: 0 };
        charge.add(bytes);
        charge
    }
}

impl Charge {
    /// For more of a request.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.add(bytes);
        let ([own, all], [most, most_in_all]) =
            (self.budget.held(Use::Request), self.budget.totals.limits.requests);
        if own > most {
            return Err(Error::limit(format!(
                "This connection has over {most} bytes of requests on their way; make fewer calls at once."
            )));
        }
        if all > most_in_all {
            return Err(Error::limit(format!(
                "The server is overloaded: it has over {most_in_all} bytes of requests on their way. Try again later."
            )));
        }
        Ok(())
    }

    /// The charge then lasts as long as the bytes do, wherever they wait.
    pub fn attach(self, data: Bytes) -> Bytes {
        struct Charged {
            data: Bytes,
            _charge: Charge,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.data
            }
        }
        Bytes::from_owner(Charged { data, _charge: self })
    }

    fn add(&mut self, bytes: usize) {
        if bytes > 0 {
            self.bytes += bytes;
            self.counts().for_each(|count| _ = count.fetch_add(bytes, SeqCst));
        }
    }

    fn counts(&self) -> impl Iterator<Item = &AtomicUsize> {
        [&self.budget.counts, &self.budget.totals.counts]
            .into_iter()
            .map(|counts| &counts[self.purpose as usize])
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.expected.bytes.fetch_sub(self.bytes, SeqCst);
        self.budget.freed.notify_waiters();
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.counts().for_each(|count| _ = count.fetch_sub(self.bytes, SeqCst));
            self.budget.freed.notify_waiters();
        }
    }
}

/// Gathers a message from its pieces. One that comes whole is not copied.
#[derive(Default)]
pub struct Gathered {
    whole: Bytes,
    pieces: Vec<u8>,
}

impl Gathered {
    /// `expected` is only the sender's word, so memory is reserved in proportion to what has come.
    pub fn push(&mut self, piece: Bytes, expected: usize) {
        // A mere piece is copied at once, or it would keep the connection's whole buffer while the rest is late.
        if self.is_empty() && piece.len() >= expected {
            self.whole = piece;
            return;
        }
        let needed = self.len() + piece.len();
        if self.pieces.capacity() < needed && needed <= expected {
            self.pieces.reserve_exact(expected.min(RESERVE_FACTOR * needed) - self.pieces.len());
        }
        self.pieces.extend_from_slice(&std::mem::take(&mut self.whole));
        self.pieces.extend_from_slice(&piece);
    }

    pub fn len(&self) -> usize {
        self.whole.len() + self.pieces.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn finish(self) -> Bytes {
        if self.pieces.is_empty() { self.whole } else { self.pieces.into() }
    }
}
