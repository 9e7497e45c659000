//! The sequences of a program. Its code may have room for only so many, so each waits for a slot.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::run::state_is_gone;
use super::{Body, Host, Kept, Partition};
use crate::execution::message::{Execute, Request};

pub(super) struct Slots {
    host: Weak<Host>,
    /// With 0 there are as many as are needed.
    count: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    taken: BTreeSet<usize>,
    /// The first steps of the sequences that have none.
    backlog: VecDeque<Execute>,
}

/// It is kept as its sequence's memory, and so is freed however that ends.
struct Slot(Arc<Slots>, usize);

impl Slots {
    pub fn new(host: Weak<Host>, count: usize) -> Arc<Self> {
        Arc::new(Self { host, count, state: Mutex::default() })
    }

    fn take(self: &Arc<Self>, state: &mut State) -> Option<Slot> {
        let number = (0..).find(|number| !state.taken.contains(number))?;
        ((self.count == 0 || number < self.count) && state.taken.insert(number))
            .then(|| Slot(self.clone(), number))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Self(slots, number) = self;
        slots.state.lock().taken.remove(number);
        let Some(host) = slots.host.upgrade() else { return };
        // Those that nobody wants any more take no slot.
        while let Some(waiting) = { slots.state.lock().backlog.pop_front() } {
            let is_wanted = host.wants(&host.state.lock(), &waiting.request.id);
            if is_wanted {
                return host.with_slot(waiting).into_iter().for_each(|execute| host.enqueue(execute));
            }
        }
    }
}

impl Partition {
    pub(super) fn slot_of(&self, request: &Request) -> usize {
        let slot = request.sequence.as_ref().and_then(|step| {
            let sequences = self.sequences.lock();
            Some(
                sequences
                    .get(&(request.id.driver.clone(), step.number))?
                    .memory
                    .as_ref()?
                    .downcast_ref::<Slot>()?
                    .1,
            )
        });
        slot.unwrap_or_default()
    }
}

impl Host {
    pub(super) fn drop_unwanted_backlog(&self) {
        let all = self.state.lock().slots.clone();
        for slots in all.iter().filter_map(Weak::upgrade) {
            let backlog = &mut slots.state.lock().backlog;
            backlog.retain(|waiting| self.wants(&self.state.lock(), &waiting.request.id));
        }
    }

    /// Gives the request back, unless it is a step for a program and must wait for a slot, or has lost its own.
    pub(super) fn with_slot(&self, execute: Execute) -> Option<Execute> {
        let request = execute.request.clone();
        let Some(step) = &request.sequence else { return Some(execute) };
        let partition =
            self.state.lock().partitions.get(&(request.plan_id.clone(), execute.partition)).cloned();
        let Some(Partition { body: Body::Program(_, _, slots), sequences, .. }) = partition.as_deref() else {
            return Some(execute);
        };
        let key = (request.id.driver.clone(), step.number);
        if let Some(kept) = sequences.lock().get_mut(&key) {
            kept.request = request.id.number;
            return Some(execute);
        }
        if step.continues {
            let error = state_is_gone(&request, execute.partition);
            self.fail(execute, error);
            return None;
        }
        let mut state = slots.state.lock();
        let Some(slot) = slots.take(&mut state) else {
            state.backlog.push_back(execute);
            return None;
        };
        drop(state);
        let _replaced = sequences
            .lock()
            .insert(key.clone(), Kept { memory: Some(Box::new(slot)), request: request.id.number });
        let state = self.state.lock();
        let is_over = state.ended.contains(&key) || !self.wants(&state, &request.id);
        drop(state);
        if is_over {
            let _slot = sequences.lock().remove(&key);
        }
        Some(execute)
    }
}
