//! One request to a program, from its turn until its last answer.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Host, Partition, Queued};
use crate::error::{Error, Result};
use crate::execution::message::{Envelope, Execute, Message, Payload, Request, Times};
use crate::execution::span::{Span, Trace};
use crate::tensor::Values;
use crate::wording::quoted;

/// Any thread may use it. Dropping it fails the request, unless that has ended.
pub struct Exchange {
    pub(super) host: Arc<Host>,
    pub(super) partition: Arc<Partition>,
    pub request: Arc<Request>,
    /// Which of the program's slots its sequence has.
    pub slot: usize,
    ready: Instant,
    start: Instant,
    inputs: Mutex<Values>,
    /// If it is traced.
    pub(super) spans: Option<Arc<Mutex<Vec<Span>>>>,
    batch_rows: AtomicU64,
    /// Whether it has sent a part. It is locked while anything is sent, which keeps the order.
    has_parts: Mutex<bool>,
    has_ended: AtomicBool,
    /// Whether it ended before its program had ended it.
    is_cut_short: AtomicBool,
}

impl Exchange {
    pub(super) fn new(
        host: Arc<Host>,
        Queued { partition, execute, ready, .. }: Queued,
        start: Instant,
    ) -> Self {
        let Execute { request, payload, .. } = execute;
        Self {
            slot: partition.slot_of(&request),
            host,
            partition,
            request,
            ready,
            start,
            inputs: Mutex::new(payload.values),
            spans: payload.trace.map(|trace| Arc::new(Mutex::new(trace.spans))),
            batch_rows: 0.into(),
            has_parts: Mutex::new(false),
            has_ended: false.into(),
            is_cut_short: false.into(),
        }
    }

    pub(super) fn lead_batch(&self, rows: u64) {
        self.batch_rows.store(rows, SeqCst);
    }

    pub fn envelope(&self) -> &Envelope {
        static EMPTY: LazyLock<Envelope> = LazyLock::new(Envelope::default);
        self.request.envelope.as_deref().unwrap_or(&EMPTY)
    }

    pub fn take_inputs(&self) -> Values {
        std::mem::take(&mut self.inputs.lock())
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cut_short.load(SeqCst)
            || self.host.check_wanted(&self.host.state.lock(), &self.request).is_err()
    }

    /// Whether a part or the end could be sent without waiting.
    pub fn has_room(&self) -> bool {
        !self
            .host
            .state
            .lock()
            .parts_under_way
            .contains(&(self.request.id.clone(), self.partition.spec.index))
    }

    /// Sends a part of the answer. It waits for a slow reader, and does nothing once the request has ended.
    pub fn send(&self, values: Values) {
        let mut has_parts = self.has_parts.lock();
        if self.has_ended() {
            return;
        }
        *has_parts = true;
        if let Err(error) =
            self.host.send_part(&self.request, self.partition.spec.index, self.payload_of(values))
        {
            self.is_cut_short.store(true, SeqCst);
            self.report(Err(error));
        }
    }

    /// With no values, the answer has had its last part. Only the first end counts, and none once it is cancelled,
    /// since its program may then have stopped half way.
    pub fn end(&self, outcome: Result<Values>) {
        let _sending = self.has_parts.lock();
        if !self.has_ended() {
            self.report(self.host.await_room(&self.request, self.partition.spec.index).and(outcome));
        }
    }

    /// Only one that has sent nothing, and so can be run again.
    pub(super) fn cut_short(&self, error: &Error) {
        if let Some(_sending) =
            self.has_parts.try_lock().filter(|has_parts| !**has_parts && !self.has_ended())
        {
            self.is_cut_short.store(true, SeqCst);
            self.report(Err(error.clone()));
        }
    }

    fn payload_of(&self, mut values: Values) -> Payload {
        values.retain(|(name, _)| self.request.outputs.contains(name));
        Payload { values, is_borrowed: true, ..Payload::default() }
    }

    fn report(&self, outcome: Result<Values>) {
        let (Self { host, request, .. }, index, end) = (self, self.partition.spec.index, Instant::now());
        self.has_ended.store(true, SeqCst);
        let times = Times {
            queue_ns: (self.start - self.ready).as_nanos() as u64,
            compute_ns: (end - self.start).as_nanos() as u64,
            batch_rows: Some(self.batch_rows.load(SeqCst)),
        };
        let mut totals = self.partition.totals.lock();
        totals.runs += 1;
        totals.failures += u64::from(outcome.is_err());
        totals.queue_ns += times.queue_ns;
        drop(totals);
        let mut state = host.state.lock();
        state.open_exchanges -= 1;
        let listener = state.listener.clone();
        drop(state);

        let own_spans = || host.spans(request, index, [self.ready, self.start, end], None);
        listener.inspect(|(listen, _)| listen(&own_spans()));
        let spans = self.spans.as_ref().map(|spans| [spans.lock().split_off(0), own_spans()].concat());
        let id = request.id.clone();
        let message = match outcome {
            Ok(values) => {
                let trace = spans.map(|spans| Trace::leaving(&host.id, Some(index), spans));
                Message::Result(
                    id,
                    Payload { times, trace, kept: request.kept.clone(), ..self.payload_of(values) },
                )
            }
            Err(error) => {
                Message::Failure { id, error, host: host.id.clone(), spans: spans.unwrap_or_default() }
            }
        };
        host.links.send(&request.id.driver, message);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.has_ended() {
            let text = format!("{} dropped the request before its last answer.", quoted(&self.request.model));
            let (this, index) = (&*self, self.partition.spec.index);
            // Whoever drops it may hold locks of its own, so it waits for no reader.
            this.host.state.lock().parts_under_way.remove(&(this.request.id.clone(), index));
            this.report(Err(Error::internal(text).answered()));
        }
    }
}
