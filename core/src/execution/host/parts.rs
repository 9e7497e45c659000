//! Sends the parts of a program's answer, no faster than its driver has room for them.

use std::time::{Duration, Instant};

use super::{Host, State};
use crate::error::{Error, Result};
use crate::execution::message::{Message, Payload, Producer, Request};

/// A program that waits for one reader serves no other request, so it does not wait long if it has any.
const READER_PATIENCE: Duration = Duration::from_secs(10);
const CHECK_PERIOD: Duration = Duration::from_millis(250);

impl Host {
    pub(super) fn send_part(&self, request: &Request, partition: u32, payload: Payload) -> Result<()> {
        self.await_room(request, partition)?;
        self.state.lock().parts_under_way.insert((request.id.clone(), partition));
        let part = Message::Part(request.id.clone(), Producer { host: self.id.clone(), partition }, payload);
        self.links.send(&request.id.driver, part);
        Ok(())
    }

    /// Waits until the driver has the run's latest part, and room for more.
    pub(super) fn await_room(&self, request: &Request, partition: u32) -> Result<()> {
        let (key, since, mut state) = ((request.id.clone(), partition), Instant::now(), self.state.lock());
        let error = loop {
            if let Err(error) = self.check_wanted(&state, request) {
                break error;
            }
            state.health.note_activity(&request.id);
            if !state.parts_under_way.contains(&key) {
                return Ok(());
            }
            if since.elapsed() > READER_PATIENCE && state.queued_runs + state.open_exchanges > 1 {
                let seconds = READER_PATIENCE.as_secs();
                break Error::limit(format!(
                    "The answer was not read for {seconds} s, while others waited for its model."
                ));
            }
            self.producers.wait_for(&mut state, CHECK_PERIOD);
        };
        state.parts_under_way.remove(&key);
        Err(error)
    }

    pub(super) fn check_wanted(&self, state: &State, request: &Request) -> Result<()> {
        if !self.wants(state, &request.id) {
            Err(Error::cancelled("The request was cancelled."))
        } else if request.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            Err(Error::deadline("The deadline passed while the request was being answered."))
        } else {
            Ok(())
        }
    }
}
