//! Lends a waiting thread to the hosts in its process.
//!
//! Handing a run to another thread and back costs as much as a small model. So the thread that asked runs
//! each partition itself, unless it is busy with another branch.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use parking_lot::Mutex;

use super::host::Turn;

pub(super) type Work = Box<dyn FnOnce() + Send>;

enum State {
    Free,
    Offered(Work),
    Busy,
    Gone,
}

pub struct Caller {
    thread: Thread,
    state: Mutex<State>,
}

impl Caller {
    pub fn current() -> Arc<Self> {
        Arc::new(Self { thread: thread::current(), state: Mutex::new(State::Free) })
    }

    /// Gives the work back unless the thread is free.
    pub(super) fn offer(&self, work: Work) -> Option<Work> {
        let mut state = self.state.lock();
        if !matches!(*state, State::Free) {
            return Some(work);
        }
        *state = State::Offered(work);
        if thread::current().id() != self.thread.id() {
            self.thread.unpark();
        }
        None
    }

    /// The work calls this before it passes its results on, so that the next partition stays on the thread.
    pub(super) fn free(&self) {
        if thread::current().id() == self.thread.id() {
            let mut state = self.state.lock();
            if matches!(*state, State::Busy) {
                *state = State::Free;
            }
        }
    }

    /// Drives the future on this thread. `park` must park the thread, and may give the wait up.
    ///
    /// If the thread is running a workload, that lends its turn meanwhile.
    pub fn block_on<T, E>(
        self: &Arc<Self>,
        future: impl Future<Output = T>,
        mut park: impl FnMut() -> Result<(), E>,
    ) -> Result<T, E> {
        let Some(turn) = Turn::lend() else { return self.drive(future, park) };
        let mut outcome = catch_unwind(AssertUnwindSafe(|| self.drive(future, &mut park)));
        // The workload cannot go on without its turn, even to fail.
        let mut reclaimed = turn.reclaim();
        while let Err(reason) = self.drive(&mut reclaimed, &mut park) {
            outcome = Ok(Err(reason));
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn drive<T, E>(
        self: &Arc<Self>,
        future: impl Future<Output = T>,
        mut park: impl FnMut() -> Result<(), E>,
    ) -> Result<T, E> {
        let waker = Waker::from(self.clone());
        let outcome = {
            let mut future = pin!(future);
            loop {
                if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                    break Ok(value);
                }
                if let Some(work) = self.take() {
                    work();
                    self.free();
                } else if let Err(reason) = park() {
                    break Err(reason);
                }
            }
        };
        let last = std::mem::replace(&mut *self.state.lock(), State::Gone);
        if let State::Offered(work) = last {
            work(); // nobody wants it now, but it holds its host's turn
        }
        outcome
    }

    fn take(&self) -> Option<Work> {
        let mut state = self.state.lock();
        match std::mem::replace(&mut *state, State::Busy) {
            State::Offered(work) => return Some(work),
            other => *state = other,
        }
        None
    }
}

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        self.thread.unpark();
    }
}
