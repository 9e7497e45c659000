//! The spans of a traced request. They ride along with its messages, and so end up at the driver.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

pub use crate::proto::link::Span;
use crate::tensor::{Name, Values};

/// Since 1970, as every time in a span is.
pub fn now_ns() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}

/// Gives moments of the past on the clock of spans.
pub struct Clock(Instant, i64);

impl Clock {
    pub fn read() -> Self {
        Self(Instant::now(), now_ns())
    }

    pub fn at(&self, moment: Instant) -> i64 {
        self.1 - self.0.saturating_duration_since(moment).as_nanos() as i64
    }
}

/// What a message of a traced request carries.
#[derive(Debug, Default)]
pub struct Trace {
    pub source: Name,
    pub source_partition: Option<u32>,
    pub sent_ns: i64,
    pub spans: Vec<Span>,
    /// How each tensor travelled, if it came from another process.
    pub ways: Vec<&'static str>,
}

impl Trace {
    pub fn leaving(source: &Name, source_partition: Option<u32>, spans: Vec<Span>) -> Box<Self> {
        Box::new(Self {
            source: source.clone(),
            source_partition,
            sent_ns: now_ns(),
            spans,
            ways: Vec::new(),
        })
    }

    /// Adds a span for the MemCopy of each tensor. Those of one message travel together.
    pub fn arrive(&mut self, host: &str, partition: Option<u32>, request: u64, values: &Values) {
        let now = now_ns();
        self.spans.extend(values.iter().enumerate().map(|(index, (name, value))| Span {
            kind: "memcopy".into(),
            name: name.to_string(),
            host: host.into(),
            partition,
            request,
            start_ns: self.sent_ns.min(now),
            end_ns: now,
            bytes: value.size() as u64,
            way: self.ways.get(index).copied().unwrap_or("local").into(),
            source: self.source.to_string(),
            source_partition: self.source_partition,
            sent_ns: self.sent_ns,
            ..Span::default()
        }));
    }
}
