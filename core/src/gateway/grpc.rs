//! ModelInfer and ModelStreamInfer.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::HeaderMap;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::inference::{Gateway, Inference};
use super::models::{Model, Port};
use super::protobuf::{parse_request, write_reply, write_stream_failure};
use crate::error::{Error, Result};
use crate::server::budget::{Budget, Charge, Room};
use crate::server::grpc::{Call, Incoming, Outgoing, Received};
use crate::tasks::{self, Task, in_proportion};
use crate::tensor::DType;

pub const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
pub const STREAM_INFER: &str = "/inference.GRPCInferenceService/ModelStreamInfer";
/// Past this many answers that a client has not taken, its stream is not read.
const MOST_UNANSWERED: usize = 256;
/// However few workers a model has, a stream may have this many of its requests running.
const LEAST_RUNNING: usize = 16;

type Begun = Result<(Inference, Option<Room>)>;
type Answer = (Vec<Bytes>, Option<Charge>);

pub async fn infer(gateway: &Arc<Gateway>, call: &mut Call) -> Result<()> {
    let Call { head, deadline, budget, incoming, outgoing } = call;
    let answer = async {
        let (inference, room) =
            begin(gateway, incoming.only_message().await?, *deadline, &head.headers, budget, false).await?;
        finish(inference, room, budget, false).await
    };
    let (parts, charge) = unless_reset(outgoing, answer).await??;
    outgoing.send(parts, charge).await
}

/// Its requests run at once, and are answered in order, but for those to decoupled models. When the server stops,
/// it answers those that it has read.
pub async fn stream_infer(
    gateway: &Arc<Gateway>,
    call: &mut Call,
    stopping: &CancellationToken,
) -> Result<()> {
    let Call { head, deadline, budget, incoming, outgoing } = call;
    let ((answers, mut in_order), (parts, mut as_they_come)) =
        (mpsc::channel(MOST_UNANSWERED - 1), mpsc::channel(1));
    let mut reading = Ok(());
    let read = async {
        let begin = |message| begin(gateway, message, *deadline, &head.headers, budget, true);
        reading = start_requests(incoming, begin, answers, parts, budget, stopping).await;
        incoming.discard().await;
        pending().await
    };
    let write = async {
        let ordered = stream::poll_fn(|context| in_order.poll_recv(context)).then(async |answer| {
            answer.await.unwrap_or_else(|failed| {
                nameless_failure(&failed.try_into_panic().map_or_else(|_| cancelled(), Error::from_panic))
            })
        });
        let mut all =
            pin!(stream::select(ordered, stream::poll_fn(|context| as_they_come.poll_recv(context))));
        while let Some((parts, charge)) = unless_reset(outgoing, all.next()).await? {
            outgoing.send(parts, charge).await?;
        }
        Ok(())
    };
    let writing: Result<()> = tokio::select! {
        biased;
        never = read => never,
        outcome = write => outcome,
    };
    writing.and(reading)
}

async fn start_requests<F: Future<Output = Begun>>(
    incoming: &mut Incoming,
    begin: impl Fn(Received) -> F,
    answers: mpsc::Sender<Task<Answer>>,
    parts: mpsc::Sender<Answer>,
    budget: &Arc<Budget>,
    stopping: &CancellationToken,
) -> Result<()> {
    while let Ok(place) = incoming.reading_ahead(answers.reserve()).await? {
        let stopped = || Error::unavailable("The server is stopping.");
        let message = stopping.run_until_cancelled(incoming.message()).await.ok_or_else(stopped)??;
        let Some(message) = message else { break };
        let (begun, budget) = (incoming.reading_ahead(begin(message)).await?, budget.clone());
        match begun {
            Ok((inference, _)) if inference.is_decoupled() => {
                tasks::detach(answer_in_parts(inference, parts.clone(), budget))
            }
            begun => place.send(tasks::spawn(async move {
                let names = begun.as_ref().map(|(inference, _)| inference.names()).unwrap_or_default();
                let answer =
                    async { begun.map(|(inference, room)| finish(inference, room, &budget, true))?.await };
                answer.await.unwrap_or_else(|error| failure(&error, names, &budget))
            })),
        }
    }
    Ok(())
}

/// It ends with the stream.
async fn answer_in_parts(inference: Inference, parts: mpsc::Sender<Answer>, budget: Arc<Budget>) {
    let (names, mut is_wanted) = (inference.names(), inference.wants_empty_final());
    let last = inference.stream(&parts, |reply| {
        is_wanted |= reply.is_last && !reply.outputs.is_empty();
        charged(write_reply(reply, true), &budget)
    });
    let last = tokio::select! {
        biased;
        () = parts.closed() => return,
        last = AssertUnwindSafe(last).catch_unwind() => last.unwrap_or_else(|panic| Err(Error::from_panic(panic))),
    };
    if is_wanted || last.is_err() {
        let _ = parts.send(last.unwrap_or_else(|error| failure(&error, names, &budget))).await;
    }
}

async fn begin(
    gateway: &Arc<Gateway>,
    Received { data, charge }: Received,
    deadline: Option<Instant>,
    headers: &HeaderMap,
    budget: &Arc<Budget>,
    on_stream: bool,
) -> Begun {
    // Raw tensors are hardly touched, but typed ones are read value by value.
    let size = data.len();
    let request = in_proportion(size / 16, || parse_request(data))?;
    let size = if request.raw.is_empty() { size } else { size / 16 };
    // It is admitted first, so that what waits for room is in the queue, and an overload is refused at once.
    let inference = in_proportion(size, || gateway.begin(request, deadline, headers)).tying(budget);
    drop(charge);
    // A decoupled model needs no room, since it sends no faster than its client reads.
    let Some((model, input_bytes)) = inference.demand().filter(|_| !inference.is_decoupled()) else {
        budget.caught_up().await;
        return Ok((inference, None));
    };
    let least = if on_stream && may_surprise(&model) {
        budget.share_of(enough_running(&model, inference.at_once()))
    } else {
        0
    };
    let expected = || model.sizes.answer_to(input_bytes).max(least);
    Ok((inference, budget.room_for(&model.plan.wiring.model, expected).await))
}

/// Whether an answer may be far larger than all before it. Nothing holds back the requests that then run already.
fn may_surprise(model: &Model) -> bool {
    let is_fixed = |port: &Port| port.shape.as_ref().is_some_and(|shape| !shape.contains(&None));
    model.outputs.iter().any(|port| port.dtype == DType::String || !is_fixed(port))
}

/// So many requests keep all of a model's workers busy, with full batches.
fn enough_running(model: &Model, at_once: usize) -> usize {
    let only_queues = model.batcher.as_ref().is_some_and(|batcher| batcher.rules.most_rows.is_none());
    at_once.saturating_mul(if only_queues { 4 * MOST_UNANSWERED } else { 4 }).max(LEAST_RUNNING)
}

async fn finish(
    inference: Inference,
    _room: Option<Room>,
    budget: &Arc<Budget>,
    on_stream: bool,
) -> Result<Answer> {
    inference.run(|reply| charged(write_reply(reply, on_stream), budget)).await
}

fn charged(parts: Vec<Bytes>, budget: &Arc<Budget>) -> Result<Answer> {
    let charge = budget.for_answer(parts.iter().map(Bytes::len).sum())?;
    Ok((parts, Some(charge)))
}

fn failure(error: &Error, (model, id): (String, String), budget: &Arc<Budget>) -> Answer {
    charged(write_stream_failure(error, model, id), budget).unwrap_or_else(|error| nameless_failure(&error))
}

async fn unless_reset<T>(outgoing: &mut Outgoing, work: impl Future<Output = T>) -> Result<T> {
    tokio::select! {
        biased;
        outcome = work => Ok(outcome),
        () = outgoing.reset() => Err(cancelled()),
    }
}

fn nameless_failure(error: &Error) -> Answer {
    (write_stream_failure(error, String::new(), String::new()), None)
}

fn cancelled() -> Error {
    Error::cancelled("The call was cancelled.")
}
