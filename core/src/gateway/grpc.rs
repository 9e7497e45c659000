//! ModelInfer and ModelStreamInfer.

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::inference::{Gateway, Inference};
use super::models::{Model, Port};
use super::protobuf::{parse_request, write_reply, write_stream_failure};
use crate::error::{Code, Error, Result};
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

/// Its requests run at once, and are answered in order. When the server stops, it answers those that it has read.
pub async fn stream_infer(
    gateway: &Arc<Gateway>,
    call: &mut Call,
    stopping: &CancellationToken,
) -> Result<()> {
    let Call { head, deadline, budget, incoming, outgoing } = call;
    let (answers, mut in_order) = mpsc::channel(MOST_UNANSWERED - 1);
    let mut reading = Ok(());
    let read = async {
        let begin = |message| begin(gateway, message, *deadline, &head.headers, budget, true);
        reading = start_requests(incoming, begin, answers, budget, stopping).await;
        incoming.discard().await;
        pending().await
    };
    let write = async {
        while let Some(answer) = unless_reset(outgoing, in_order.recv()).await? {
            let (parts, charge) = unless_reset(outgoing, answer).await?.unwrap_or_else(|failed| {
                let error = failed.try_into_panic().map_or_else(|_| cancelled(), Error::from_panic);
                nameless_failure(&error)
            });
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
    budget: &Arc<Budget>,
    stopping: &CancellationToken,
) -> Result<()> {
    while let Ok(place) = incoming.reading_ahead(answers.reserve()).await? {
        let stopped = || Error::unavailable("The server is stopping.");
        let message = stopping.run_until_cancelled(incoming.message()).await.ok_or_else(stopped)??;
        let Some(message) = message else { break };
        let (begun, budget) = (incoming.reading_ahead(begin(message)).await?, budget.clone());
        place.send(tasks::spawn(async move {
            let (model, id) = begun.as_ref().map(|(inference, _)| inference.names()).unwrap_or_default();
            let answer =
                async { begun.map(|(inference, room)| finish(inference, room, &budget, true))?.await };
            answer.await.unwrap_or_else(|error| {
                let parts = write_stream_failure(&error, model, id);
                match budget.for_answer(parts[0].len()) {
                    Ok(charge) => (parts, Some(charge)),
                    Err(error) => nameless_failure(&error),
                }
            })
        }));
    }
    Ok(())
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
    let inference = in_proportion(size, || gateway.begin(request, deadline, headers));
    drop(charge);
    let Some((model, input_bytes)) = inference.demand() else {
        budget.caught_up().await;
        return Ok((inference, None));
    };
    let least = if on_stream && may_surprise(&model) { budget.share_of(enough_running(&model)) } else { 0 };
    let expected = || model.sizes.answer_to(input_bytes).max(least);
    Ok((inference, budget.room_for(&model.plan.wiring.model, expected).await))
}

/// Whether an answer may be far larger than all before it. Nothing holds back the requests that then run already.
fn may_surprise(model: &Model) -> bool {
    let is_fixed = |port: &Port| port.shape.as_ref().is_some_and(|shape| !shape.contains(&None));
    model.outputs.iter().any(|port| port.dtype == DType::String || !is_fixed(port))
}

/// So many requests keep all of a model's workers busy, with full batches.
fn enough_running(model: &Model) -> usize {
    let rows = model.batcher.as_ref().map_or(1, |batcher| batcher.rules.most_rows.unwrap_or(MOST_UNANSWERED));
    (4 * model.plan.workers()).saturating_mul(rows).max(LEAST_RUNNING)
}

async fn finish(
    inference: Inference,
    _room: Option<Room>,
    budget: &Arc<Budget>,
    on_stream: bool,
) -> Result<Answer> {
    let written = inference.run(|reply| {
        let parts = write_reply(reply, on_stream);
        let charge = budget.for_answer(parts.iter().map(Bytes::len).sum())?;
        Ok((parts, Some(charge)))
    });
    written.await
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
    Error::new(Code::Cancelled, "The call was cancelled.")
}
