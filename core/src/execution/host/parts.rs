//! Sends the parts of a run's answer, no faster than its driver has room for them.

use std::time::Instant;

use super::Host;
use crate::error::{Code, Error, Result};
use crate::execution::message::{Message, Producer, Request};
use crate::tensor::Values;

impl Host {
    pub(super) fn send_part(&self, request: &Request, partition: u32, values: Values) -> Result<()> {
        self.await_room(request, partition)?;
        self.state.lock().parts_under_way.insert((request.id.clone(), partition));
        let part = Message::Part(request.id.clone(), Producer { host: self.id.clone(), partition }, values);
        self.links.send(&request.id.driver, part);
        Ok(())
    }

    /// Waits until the driver has the run's latest part, and room for more.
    pub(super) fn await_room(&self, request: &Request, partition: u32) -> Result<()> {
        let (key, mut state) = ((request.id.clone(), partition), self.state.lock());
        let error = loop {
            if !self.wants(&state, &request.id) {
                break Error::new(Code::Cancelled, "The request was cancelled.");
            }
            if request.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break Error::deadline("The deadline passed while the answer was being sent.");
            }
            match request.deadline {
                _ if !state.parts_under_way.contains(&key) => return Ok(()),
                Some(deadline) => _ = self.producers.wait_until(&mut state, deadline),
                None => self.producers.wait(&mut state),
            }
        };
        state.parts_under_way.remove(&key);
        Err(error)
    }
}
