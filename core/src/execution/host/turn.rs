//! The turn that a thread holds while it runs a workload, and lends while that waits for another model.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::{Host, Partition};

const HAS_LANE: &str = "a lane stays while it has runs";

thread_local! {
    static HELD: RefCell<Option<Turn>> = const { RefCell::new(None) };
}

pub struct Turn {
    pub(super) host: Arc<Host>,
    pub(super) partition: Arc<Partition>,
}

impl Turn {
    /// The work must not panic.
    pub(super) fn hold<T>(self, work: impl FnOnce() -> T) -> T {
        let outer = HELD.replace(Some(self));
        let outcome = work();
        HELD.replace(outer);
        outcome
    }

    /// Whether this thread is running a workload.
    pub fn is_held() -> bool {
        HELD.with_borrow(Option::is_some)
    }

    /// Lends this thread's turn, if it has one.
    pub fn lend() -> Option<Self> {
        let turn = HELD.take()?;
        let (mut state, lane, now) = (turn.host.state.lock(), &turn.partition.lane, Instant::now());
        state.lanes.get_mut(lane).expect(HAS_LANE).lend();
        let next = state.start(lane, now);
        drop(state);
        turn.host.launch(next, now);
        Some(turn)
    }

    /// The workload may go on once the receiver is ready.
    pub fn reclaim(self) -> oneshot::Receiver<()> {
        let reclaimed = self.host.state.lock().lanes.get_mut(&self.partition.lane).expect(HAS_LANE).reclaim();
        HELD.set(Some(self));
        reclaimed
    }
}
