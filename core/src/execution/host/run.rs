//! One run of a partition, from its turn to the messages that carry its outputs.

use std::collections::hash_map::Entry;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::{Body, Host, Kept, Partition, Queued, SequenceKey, Turn};
use crate::error::{Error, Result};
use crate::execution::message::{Event, Execute, Message, Payload, Request};
use crate::execution::span::{Clock, Span, Trace};
use crate::execution::threads;
use crate::execution::workload::{Memory, Run, Timing, Workload};
use crate::tensor::{Name, Values, find};
use crate::wording::quoted;

impl Host {
    pub(super) fn run(self: Arc<Self>, queued: Queued, turn: Instant) {
        let partition = queued.partition.clone();
        match &partition.body {
            Body::Workload(workload) => self.run_workload(&**workload, queued, turn),
            Body::Program(program, schedule, _) => self.run_program(&**program, schedule, queued, turn),
        }
    }

    fn run_workload(self: Arc<Self>, workload: &dyn Workload, queued: Queued, turn: Instant) {
        let Queued { partition, mut execute, ready, .. } = queued;
        let (request, start) = (execute.request.clone(), Instant::now());
        let is_wanted = {
            let mut state = self.state.lock();
            state.health.began(&request.id, &partition.lane, start, false);
            self.wants(&state, &request.id)
        };
        let held = Turn { host: self.clone(), partition: partition.clone() };
        let work = || contain_panic(|| self.execute(workload, &partition, &mut execute, ready, start));
        let outcome = is_wanted.then(|| threads::occupied(|| held.hold(work)));

        let (end, mut state) = (Instant::now(), self.state.lock());
        let was_reported = state.health.ended(&request.id, start, end);
        if let Some(lane) = state.lanes.get_mut(&partition.lane) {
            lane.finish(turn, matches!(outcome, Some(Ok(_))).then(|| end - start));
        }
        let next = state.start(&partition.lane, end);
        drop(state);
        if was_reported || (is_wanted && request.watched) {
            self.links.send(&request.id.driver, Message::notice(Event::Ran, &self.id, request.id.clone()));
        }
        self.launch(next, end);
        if let Some(caller) = &request.caller {
            caller.free();
        }
        let passed =
            outcome.map(|outputs| contain_panic(|| self.pass_on(&partition, &mut execute, &outputs?)));
        if let Some(Err(error)) = passed {
            self.fail(execute, error);
        }
    }

    pub(super) fn begin(&self, request: &Request, start: Instant) -> Result<()> {
        if request.deadline.is_some_and(|deadline| start > deadline) {
            return Err(Error::deadline("The deadline passed while the request was queued."));
        }
        if let Some(driver) = request.watched.then(|| self.links.get(&request.id.driver)).flatten() {
            // It must be out before a crash.
            driver.send_and_flush(Message::notice(Event::Running, &self.id, request.id.clone()));
        }
        Ok(())
    }

    /// Adds what the run takes to the message's times and spans, and to the partition's totals.
    fn execute(
        &self,
        workload: &dyn Workload,
        partition: &Partition,
        execute: &mut Execute,
        ready: Instant,
        start: Instant,
    ) -> Result<Values> {
        let Execute { request, payload, .. } = execute;
        self.begin(request, start)?;
        let listener = self.state.lock().listener.clone();
        let times_layers =
            listener.as_ref().is_some_and(|own| own.1) || (request.layers && payload.trace.is_some());
        let inputs = std::mem::take(&mut payload.values);
        let crossed = partition.spec.boundary.iter().filter_map(|name| find(&inputs, name));
        let boundary_bytes: usize = crossed.map(|value| value.size()).sum();

        let timing = times_layers.then(|| Timing { start, end: start, layers: Vec::new() });
        let (outcome, timing) = self.in_sequence(workload, partition, request, inputs, timing);

        let end = Instant::now();
        let queue_ns = (start - ready).as_nanos() as u64;
        let compute_ns =
            timing.as_ref().map_or(end - start, |timing| timing.end - timing.start).as_nanos() as u64;
        payload.times.queue_ns = payload.times.queue_ns.saturating_add(queue_ns);
        payload.times.compute_ns = payload.times.compute_ns.saturating_add(compute_ns);
        let mut totals = partition.totals.lock();
        totals.runs += 1;
        totals.failures += u64::from(outcome.is_err());
        totals.queue_ns += queue_ns;
        totals.compute_ns += compute_ns;
        totals.boundary_bytes += boundary_bytes as u64;
        drop(totals);

        if payload.trace.is_some() || listener.is_some() {
            let spans = self.spans(request, partition.spec.index, [ready, start, end], timing);
            listener.inspect(|(listen, _)| listen(&spans));
            if let Some(trace) = &mut payload.trace {
                trace.spans.extend(spans.into_iter().filter(|span| request.layers || span.kind != "layer"));
            }
        }
        outcome
    }

    /// Runs the workload with its sequence's memory, if the request is a step of one.
    fn in_sequence(
        &self,
        workload: &dyn Workload,
        partition: &Partition,
        request: &Request,
        inputs: Values,
        timing: Option<Timing>,
    ) -> (Result<Values>, Option<Timing>) {
        let key = request.sequence.as_ref().map(|step| (request.id.driver.clone(), step.number));
        let mut memory = key.as_ref().and_then(|key| self.take_memory(partition, key, request));
        let is_gone = memory.is_none()
            && partition.spec.keeps_state
            && request.sequence.as_ref().is_some_and(|s| s.continues);
        let mut run = Run { memory: key.is_some().then_some(&mut memory), timing };
        let outcome = if is_gone {
            Err(state_is_gone(request, partition.spec.index))
        } else {
            contain_panic(|| workload.run(inputs, &mut run))
        };
        let timing = run.timing;
        if let Some(key) = key
            && let Entry::Occupied(mut kept) = partition.sequences.lock().entry(key)
        {
            std::mem::swap(&mut kept.get_mut().memory, &mut memory);
            if kept.get().memory.is_none() {
                kept.remove();
            }
        }
        (outcome, timing)
    }

    /// It leaves an empty entry. Whatever frees the sequence during the step removes that, and so nothing is kept.
    fn take_memory(&self, partition: &Partition, key: &SequenceKey, request: &Request) -> Option<Memory> {
        let empty = Kept { memory: None, request: request.id.number };
        let kept = partition.sequences.lock().insert(key.clone(), empty);
        let state = self.state.lock();
        let is_over = state.ended.contains(key) || !self.wants(&state, &request.id);
        drop(state);
        if is_over {
            partition.sequences.lock().remove(key);
        }
        kept?.memory
    }

    pub(super) fn spans(
        &self,
        request: &Request,
        partition: u32,
        moments: [Instant; 3],
        timing: Option<Timing>,
    ) -> Vec<Span> {
        let ([ready, start, end], clock) = (moments, Clock::read());
        let span = |kind: &str, start, end| Span {
            kind: kind.into(),
            name: request.model.to_string(),
            host: self.id.to_string(),
            partition: Some(partition),
            request: request.id.number,
            start_ns: clock.at(start),
            end_ns: clock.at(end),
            ..Span::default()
        };
        let Some(timing) = timing else { return vec![span("queue", ready, start), span("run", start, end)] };
        let mut spans = vec![span("queue", ready, start), span("profiler", start, timing.start)];
        spans.push(span("run", timing.start, timing.end));
        let layers = timing.layers.into_iter();
        spans.extend(layers.map(|layer| Span {
            name: layer.name,
            op: layer.op,
            ..span("layer", layer.start, layer.end)
        }));
        spans.push(span("profiler", timing.end, end));
        spans
    }

    fn pass_on(&self, partition: &Partition, done: &mut Execute, outputs: &Values) -> Result<()> {
        let (spec, request, Payload { times, trace, .. }) =
            (&partition.spec, &done.request, &mut done.payload);
        let mut payload_of = |names: &mut dyn Iterator<Item = &Name>| {
            let lacks = |name: &Name| {
                let (backend, name) = (&self.settings.name, quoted(name));
                Error::internal(format!("The outputs of {backend} cannot be passed on: it gave no {name}."))
            };
            let value =
                |name: &Name| Ok((name.clone(), find(outputs, name).ok_or_else(|| lacks(name))?.clone()));
            let values = names.map(value).collect::<Result<Values>>()?;
            // The first message takes all the spans, so that none arrives twice.
            let trace =
                trace.as_mut().map(|own| Trace::leaving(&self.id, Some(spec.index), own.spans.split_off(0)));
            Ok::<_, Error>(Payload { values, times: *times, trace, ..Payload::default() })
        };
        for destination in &spec.destinations {
            let unrouted = || Error::input(format!("The route has no stage {}.", destination.stage));
            let host = request.route.get(destination.stage).ok_or_else(unrouted)?;
            let payload = payload_of(&mut destination.tensors.iter())?;
            let execute = Execute { request: request.clone(), partition: destination.partition, payload };
            match self.links.get(host) {
                Some(link) => link.send(Message::Execute(execute)),
                None => self.links.send(&request.id.driver, Message::Relay(host.clone(), execute)),
            }
        }
        if spec.reports() {
            let payload = payload_of(&mut spec.results.iter().filter(|name| request.outputs.contains(name)))?;
            self.links.send(
                &request.id.driver,
                Message::Result(request.id.clone(), Payload { kept: request.kept.clone(), ..payload }),
            );
        }
        Ok(())
    }
}

pub(super) fn state_is_gone(request: &Request, partition: u32) -> Error {
    Error::model(format!(
        "The state of this sequence is gone from partition {partition} of {}: the sequence has ended, or its \
         worker was lost or replaced. Start a new one.",
        quoted(&request.model),
    ))
}

pub(super) fn contain_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(panic)))
}
