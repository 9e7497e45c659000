//! Bounds on the bytes that clients can make a server hold, for each connection and in all.
//!
//! A request that does not fit is refused, since requests that waited for one another's memory could wait for
//! ever. Answers are bounded by back-pressure: a connection that does not take them starts no more requests.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use tokio::sync::Notify;

use crate::error::{Error, Result};

/// An answer of up to this size needs no room kept for it, so a small model never waits for a large one.
const SMALL_BYTES: usize = 64 << 10;
/// It is large so that a message is seldom moved as it grows. What is reserved is not touched.
const RESERVE_FACTOR: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Of the requests that are being read, on one connection and on all.
    pub requests: [usize; 2],
    /// Of the answers that are expected or unsent, likewise. Past twice the second, a large answer is refused.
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
    Expected,
    Unsent,
}

type Counts = [AtomicUsize; 3];

pub struct Totals {
    limits: Limits,
    counts: Counts,
}

/// One connection's share.
pub struct Budget {
    totals: Arc<Totals>,
    counts: Counts,
    freed: Notify,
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
        Arc::new(Budget { totals: self.clone(), counts: Counts::default(), freed: Notify::new() })
    }
}

impl Budget {
    /// It is empty at first, and grows as the request comes.
    pub fn for_request(self: &Arc<Self>) -> Charge {
        self.charge(Use::Request, 0)
    }

    /// Waits until the connection has room for an answer of about this size. One answer always fits.
    pub async fn room_for(self: &Arc<Self>, expected: usize) -> Charge {
        let expected = if expected > SMALL_BYTES { expected } else { 0 };
        loop {
            let freed = pin!(self.freed.notified());
            let ([own, all], [most, most_in_all]) = (self.held(Use::Unsent), self.totals.limits.answers);
            let kept = if expected > 0 { self.held(Use::Expected)[0] } else { 0 };
            if own + kept == 0 || (own + kept + expected <= most && all <= most_in_all) {
                return self.charge(Use::Expected, expected);
            }
            freed.await;
        }
    }

    /// For an answer that is ready.
    pub fn for_answer(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let (all, most) = (self.held(Use::Unsent)[1], 2 * self.totals.limits.answers[1]);
        if bytes > SMALL_BYTES && all > most {
            return Err(Error::limit(format!(
                "Clients have over {most} bytes of answers that they have not read."
            )));
        }
        Ok(self.charge(Use::Unsent, bytes))
    }

    pub fn has_unsent(&self) -> bool {
        self.held(Use::Unsent)[0] > 0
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
