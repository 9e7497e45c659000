//! The parts of an answer that a driver holds until they are read.
//!
//! A run sends nothing after a part until it is told to proceed. So no message overtakes a part, and holding
//! that word back stops the run.

use std::collections::VecDeque;

use super::message::Producer;
use crate::tensor::{Values, total_size};

const MAX_BYTES: usize = 1 << 20;
const MAX_PARTS: usize = 1024;

#[derive(Default)]
pub(super) struct Parts {
    unread: VecDeque<Values>,
    bytes: usize,
    stopped: Vec<Producer>,
}

impl Parts {
    /// Gives the runs that may proceed.
    pub fn push(&mut self, producer: Producer, values: Values) -> Vec<Producer> {
        self.bytes += total_size(&values);
        self.unread.push_back(values);
        self.stopped.push(producer);
        self.released()
    }

    /// Also gives the runs that may proceed.
    pub fn pop(&mut self) -> Option<(Values, Vec<Producer>)> {
        let values = self.unread.pop_front()?;
        self.bytes -= total_size(&values);
        Some((values, self.released()))
    }

    fn released(&mut self) -> Vec<Producer> {
        let has_room = self.bytes < MAX_BYTES && self.unread.len() < MAX_PARTS;
        if has_room { std::mem::take(&mut self.stopped) } else { Vec::new() }
    }
}
