//! Execution's messages, to and from frames.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handles::Hints;
use crate::error::{Code, Error, KINDS, Kind, Result};
use crate::execution::message::{
    Execute, Message, Payload, Producer, Request, RequestId, SequenceStep, Times,
};
use crate::execution::span::Trace;
use crate::proto::link::{self as pb, Frame, TensorHandle, frame};
use crate::tensor::{Name, Value};
use crate::wording::brief;

pub fn encode(message: Message, export: impl FnMut(&str, &Value, Hints) -> TensorHandle) -> Frame {
    let (id, payload, kind) = match message {
        Message::Execute(execute) => encode_execute(execute, ""),
        Message::Relay(host, execute) => encode_execute(execute, &host),
        Message::Result(id, payload) => (id, Some(payload), frame::Kind::Result(true)),
        Message::Part(id, Producer { host, partition }, payload) => {
            let producer = pb::Producer { host: host.to_string(), partition };
            (id, Some(payload), frame::Kind::Part(producer))
        }
        Message::Proceed(id, partition) => (id, None, frame::Kind::Proceed(partition)),
        Message::Failure { id, error, host, spans } => {
            let kind = KINDS.iter().position(|kind| *kind == error.kind).unwrap_or_default() as u32;
            let (code, text, host) = (error.code as u32, brief(&error.text), host.to_string());
            (id, None, frame::Kind::Failure(pb::Failure { code, text, host, kind, spans }))
        }
        Message::Cancel(id) => (id, None, frame::Kind::Cancel(true)),
        Message::Call(id, call, payload) => (id, Some(payload), frame::Kind::Call(*call)),
        Message::Dependency(dependency) => (RequestId::default(), None, frame::Kind::Dependency(dependency)),
        Message::Release(number) => (RequestId::default(), None, frame::Kind::Release(number)),
        Message::EndSequence { driver, number } => {
            (RequestId { driver, ..RequestId::default() }, None, frame::Kind::EndSequence(number))
        }
        Message::Notice { event, sender, request, peer } => {
            let notice =
                pb::Notice { event: event.into(), sender: sender.to_string(), peer: peer.to_string() };
            (request, None, frame::Kind::Notice(notice))
        }
    };
    Frame {
        id: Some(pb::RequestId { driver: id.driver.to_string(), number: id.number, attempt: id.attempt }),
        payload: payload.map(|payload| encode_payload(payload, export)),
        kind: Some(kind),
    }
}

fn encode_execute(execute: Execute, relay_to: &str) -> (RequestId, Option<Payload>, frame::Kind) {
    let Execute { request, partition, payload } = execute;
    let strings = |names: &[Name]| names.iter().map(|name| name.to_string()).collect();
    let execute = pb::Execute {
        model: request.model.to_string(),
        plan_id: request.plan_id.to_string(),
        partition,
        route: strings(&request.route),
        replaceable: strings(&request.replaceable),
        outputs: strings(&request.outputs),
        seconds_left: request.deadline.map(|end| (end - Instant::now()).as_secs_f64()),
        priority: request.priority,
        sequence: request.sequence.as_ref().map(|step| step.number),
        sequence_continues: request.sequence.as_ref().is_some_and(|step| step.continues),
        watched: request.watched,
        layers: request.layers,
        nested: request.nested,
        envelope: request.envelope.as_deref().cloned(),
        kept: strings(&request.kept),
        relay_to: relay_to.into(),
    };
    (request.id.clone(), Some(payload), frame::Kind::Execute(execute))
}

fn encode_payload(
    payload: Payload,
    mut export: impl FnMut(&str, &Value, Hints) -> TensorHandle,
) -> pb::Payload {
    let hints = |name| Hints { may_stay: payload.kept.contains(name), is_borrowed: payload.is_borrowed };
    pb::Payload {
        tensors: payload.values.iter().map(|(name, value)| export(name, value, hints(name))).collect(),
        batch_rows: payload.times.batch_rows,
        queue_ns: payload.times.queue_ns,
        compute_ns: payload.times.compute_ns,
        trace: payload.trace.map(|trace| pb::Trace {
            source: trace.source.to_string(),
            source_partition: trace.source_partition,
            sent_ns: trace.sent_ns,
            spans: trace.spans,
        }),
    }
}

pub fn id_of(frame: &Frame) -> RequestId {
    let id = |id: &pb::RequestId| RequestId {
        driver: (*id.driver).into(),
        number: id.number,
        attempt: id.attempt,
    };
    frame.id.as_ref().map(id).unwrap_or_default()
}

/// None for a frame that is the link's own business.
pub fn decode(
    frame: Frame,
    import: impl FnMut(TensorHandle) -> Result<(Value, &'static str)>,
) -> Result<Option<Message>> {
    let (id, payload) = (id_of(&frame), decode_payload(frame.payload.unwrap_or_default(), import)?);
    let names = |strings: Vec<String>| strings.into_iter().map(Name::from).collect();
    Ok(Some(match frame.kind {
        Some(frame::Kind::Execute(execute)) => {
            let left = execute.seconds_left.and_then(|left| Duration::try_from_secs_f64(left.max(0.0)).ok());
            let request = Request {
                id,
                model: execute.model.into(),
                plan_id: execute.plan_id.into(),
                route: names(execute.route),
                replaceable: names(execute.replaceable),
                outputs: names(execute.outputs),
                deadline: left.and_then(|left| Instant::now().checked_add(left)),
                priority: execute.priority,
                sequence: execute
                    .sequence
                    .map(|number| SequenceStep { number, continues: execute.sequence_continues }),
                watched: execute.watched,
                layers: execute.layers,
                nested: execute.nested,
                envelope: execute.envelope.map(Arc::new),
                kept: names(execute.kept),
                caller: None,
            };
            let run = Execute { request: Arc::new(request), partition: execute.partition, payload };
            match &*execute.relay_to {
                "" => Message::Execute(run),
                host => Message::Relay(host.into(), run),
            }
        }
        Some(frame::Kind::Result(_)) => Message::Result(id, payload),
        Some(frame::Kind::Part(pb::Producer { host, partition })) => {
            Message::Part(id, Producer { host: host.into(), partition }, payload)
        }
        Some(frame::Kind::Proceed(partition)) => Message::Proceed(id, partition),
        Some(frame::Kind::Failure(failure)) => {
            let kind = KINDS.get(failure.kind as usize).copied().unwrap_or(Kind::Plain);
            let error = Error::new(Code::from_number(failure.code), failure.text).of_kind(kind);
            Message::Failure { id, error, host: failure.host.into(), spans: failure.spans }
        }
        Some(frame::Kind::Cancel(_)) => Message::Cancel(id),
        Some(frame::Kind::Call(call)) => Message::Call(id, Box::new(call), payload),
        Some(frame::Kind::Dependency(dependency)) => Message::Dependency(dependency),
        Some(frame::Kind::Release(number)) => Message::Release(number),
        Some(frame::Kind::EndSequence(number)) => Message::EndSequence { driver: id.driver, number },
        Some(frame::Kind::Notice(notice)) => Message::Notice {
            event: notice.event(),
            sender: notice.sender.into(),
            request: id,
            peer: notice.peer.into(),
        },
        Some(frame::Kind::Hello(_) | frame::Kind::Chunk(_)) | None => return Ok(None),
    }))
}

fn decode_payload(
    payload: pb::Payload,
    mut import: impl FnMut(TensorHandle) -> Result<(Value, &'static str)>,
) -> Result<Payload> {
    // Every handle is imported before any error counts, so that every lease ends.
    let named = |handle: TensorHandle| (Name::from(&*handle.name), import(handle));
    let imported: Vec<_> = payload.tensors.into_iter().map(named).collect();
    let (mut values, mut ways) = (Vec::with_capacity(imported.len()), Vec::new());
    for (name, outcome) in imported {
        let (value, way) = outcome?;
        values.push((name, value));
        ways.extend(payload.trace.as_ref().map(|_| way));
    }
    let trace = payload.trace.map(|pb::Trace { source, source_partition, sent_ns, spans }| {
        Box::new(Trace { source: source.into(), source_partition, sent_ns, spans, ways })
    });
    let times =
        Times { queue_ns: payload.queue_ns, compute_ns: payload.compute_ns, batch_rows: payload.batch_rows };
    Ok(Payload { values, times, trace, ..Payload::default() })
}
