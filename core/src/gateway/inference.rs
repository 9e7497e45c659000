//! One inference, from a parsed request to its reply, however it came.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::mpsc;

use super::admission::Admission;
use super::admitting::Admitted;
use super::calls::Calls;
use super::models::{Catalogue, Model};
use super::outputs::{Wanted, answer, values_of};
use super::regions::Regions;
use super::request::{Reply, Request};
use super::sampling::Sampling;
use crate::error::{Code, Error, Result};
use crate::execution::executor::{Executor, Placement, Report};
use crate::execution::plan::Hold;
use crate::execution::retry::Retry;
use crate::execution::sequences::Sequences;
use crate::execution::span::now_ns;
use crate::tasks;
use crate::tensor::{Name, Values, total_size};
use crate::wording::{quoted, seconds};

/// Twice what W3C's Trace Context asks a server to pass on.
const LONGEST_TRACE_HEADER: usize = 1024;
/// Of the requests that have ended and that the log has not yet taken.
const MOST_ENDED: usize = 20_000;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_request_bytes: usize,
    pub max_queue: usize,
    pub max_queue_bytes: usize,
    pub allow_client_shm: bool,
    /// Failures and traced requests are always reported.
    pub reports_successes: bool,
    /// None if traces are off.
    pub sampling: Option<Sampling>,
}

/// What the log and the traces are told of a request.
pub struct Ended {
    /// As the request named it.
    pub model: String,
    pub client_id: String,
    /// None if no such model is served.
    pub version: Option<Name>,
    /// The headers `traceparent` and `tracestate`.
    pub trace_context: [String; 2],
    pub traced: bool,
    pub start_ns: i64,
    pub total: Duration,
    pub error: Option<Error>,
    pub report: Report,
}

pub struct Gateway {
    pub settings: Settings,
    pub executor: Arc<Executor>,
    pub sequences: Arc<Sequences<Arc<Model>>>,
    pub regions: Regions,
    pub admission: Mutex<Admission>,
    /// The requests that failed before they had a model.
    pub unserved: Mutex<HashMap<Code, u64>>,
    pub(super) catalogue: RwLock<Catalogue>,
    pub(super) calls: Arc<Calls>,
    pub(super) trials: Mutex<Weak<Self>>,
    ended: Mutex<(Vec<Ended>, u64)>,
}

/// What a request inherits from the ensemble or the program that makes it.
#[derive(Clone, Default)]
pub(super) struct Parent {
    /// The nearest program that waits for it, and how many do.
    pub caller: Option<Name>,
    pub depth: u32,
    /// How many ensembles it lies within.
    pub ensembles: usize,
    pub deadline: Option<Instant>,
    pub priority: u64,
    pub traced: bool,
    /// The version that an ensemble has chosen.
    pub model: Option<Arc<Model>>,
    /// The outputs that may stay on their workers, as the request names them.
    pub kept: Vec<Name>,
    /// If it is a trial, the replica to run it on.
    pub trial: Option<usize>,
}

/// A request that has been checked and admitted. However it ends, it is counted when it is dropped.
pub struct Inference {
    pub(super) gateway: Arc<Gateway>,
    pub(super) request: Request,
    /// None for a client's.
    pub(super) parent: Option<Box<Parent>>,
    trace_context: [String; 2],
    pub(super) traced: bool,
    pub(super) start: Instant,
    pub(super) deadline: Option<Instant>,
    pub(super) model: Option<(Arc<Model>, Hold)>,
    pub(super) admitted: Option<Admitted>,
    outcome: Option<Result<()>>,
}

/// One of a request's answers, as its model gave it.
struct Answer<'a> {
    model: &'a Model,
    id: &'a str,
    wanted: &'a [Wanted],
    results: &'a Values,
    is_last: bool,
}

impl Gateway {
    pub fn new(executor: Arc<Executor>, settings: Settings) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            calls: Calls::new(this.clone(), &executor),
            settings,
            sequences: Sequences::new(executor.clone()),
            executor,
            regions: Regions::new(settings.allow_client_shm),
            admission: Mutex::new(Admission::new(settings.max_queue, settings.max_queue_bytes)),
            unserved: Mutex::default(),
            catalogue: RwLock::default(),
            trials: Mutex::default(),
            ended: Mutex::default(),
        })
    }

    pub fn offer(&self, catalogue: Catalogue) {
        self.admission.lock().share_among(&catalogue.names().cloned().collect::<Vec<_>>());
        self.calls.follow(&catalogue);
        let _replaced = std::mem::replace(&mut *self.catalogue.write(), catalogue);
        self.expire_sequences();
    }

    pub fn find(&self, name: &str, version: &str) -> Result<Arc<Model>> {
        self.catalogue.read().find(name, version).cloned()
    }

    pub fn expire_sequences(&self) {
        self.sequences.expire(|name| self.catalogue.read().contains(name));
    }

    /// Also gives how many were left out, since they came faster than they were taken.
    pub fn take_ended(&self) -> (Vec<Ended>, u64) {
        std::mem::take(&mut *self.ended.lock())
    }

    /// Nothing is awaited before a request is queued, so the steps of one stream keep their order.
    pub fn begin(
        self: &Arc<Self>,
        request: Request,
        deadline: Option<Instant>,
        headers: &http::HeaderMap,
    ) -> Inference {
        let header = |name| {
            let value = headers.get(name).filter(|value| value.len() <= LONGEST_TRACE_HEADER);
            value.and_then(|value| value.to_str().ok()).unwrap_or_default().into()
        };
        let sampling = self.settings.sampling;
        let trace_context: [String; 2] =
            sampling.map(|_| ["traceparent", "tracestate"].map(header)).unwrap_or_default();
        let traced = sampling.is_some_and(|sampling| sampling.picks(&trace_context[0]));
        Inference::new(self.clone(), request, deadline, None, trace_context, traced)
    }

    /// For a step of an ensemble, or a program's call.
    pub(super) fn begin_for(self: &Arc<Self>, parent: Parent, request: Request) -> Inference {
        let Parent { deadline, traced, trial, .. } = parent;
        let mut inference = Inference::new(
            self.clone(),
            request,
            deadline,
            Some(Box::new(parent)),
            Default::default(),
            traced,
        );
        if let Some((replica, Admitted { job, .. })) = trial.zip(inference.admitted.as_mut()) {
            (job.options.retry, job.options.placement) = (Retry::Trial, Placement::Nth(replica));
        }
        inference
    }
}

impl Inference {
    fn new(
        gateway: Arc<Gateway>,
        request: Request,
        deadline: Option<Instant>,
        parent: Option<Box<Parent>>,
        trace_context: [String; 2],
        traced: bool,
    ) -> Self {
        let (start, model, admitted, outcome) = (Instant::now(), None, None, None);
        let mut inference = Self {
            gateway,
            request,
            parent,
            trace_context,
            traced,
            start,
            deadline,
            model,
            admitted,
            outcome,
        };
        inference.outcome = inference.admit().err().map(Err);
        inference
    }

    /// The names by which its client knows it.
    pub fn names(&self) -> (String, String) {
        (self.request.model.clone(), self.request.id.clone())
    }

    /// Its model and the bytes of its inputs, unless it was refused.
    pub fn demand(&self) -> Option<(Arc<Model>, usize)> {
        let admitted = self.admitted.as_ref().filter(|_| self.outcome.is_none())?;
        Some((self.model.as_ref()?.0.clone(), total_size(&admitted.job.order.inputs)))
    }

    pub fn is_decoupled(&self) -> bool {
        self.outcome.is_none() && self.model.as_ref().is_some_and(|(model, _)| model.policy.is_decoupled)
    }

    /// For a caller that takes one answer. `write` turns the reply into what is sent.
    pub async fn run<T>(mut self, mut write: impl FnMut(Reply<'_>) -> Result<T>) -> Result<T> {
        self.answer(None, |answer| write(answer.reply()?)).await
    }

    /// Gives the last answer, after it has sent any others to `parts`.
    pub async fn stream<T>(
        mut self,
        parts: &mpsc::Sender<T>,
        mut write: impl FnMut(Reply<'_>) -> Result<T>,
    ) -> Result<T> {
        self.answer(Some(parts), |answer| write(answer.reply()?)).await
    }

    /// The same for another model, with what the request has taken.
    pub(super) async fn run_for_parent(
        mut self,
        parts: Option<&mpsc::Sender<Values>>,
    ) -> (Result<Values>, Report) {
        let outcome = self
            .answer(parts, |Answer { wanted, results, model, .. }| values_of(wanted, results, model))
            .await;
        (
            outcome,
            self.admitted
                .as_mut()
                .map(|admitted| std::mem::take(&mut admitted.job.report))
                .unwrap_or_default(),
        )
    }

    async fn answer<T>(
        &mut self,
        parts: Option<&mpsc::Sender<T>>,
        mut write: impl FnMut(Answer<'_>) -> Result<T>,
    ) -> Result<T> {
        if self.is_decoupled() && parts.is_none() {
            let text = format!(
                "{} has a decoupled transaction policy, and may give any number of answers; ask on a stream.",
                quoted(&self.request.model),
            );
            self.outcome = Some(Err(Error::new(Code::Unimplemented, text)));
        }
        if let Some(Err(refusal)) = &self.outcome {
            return Err(refusal.clone());
        }
        let (Some((model, _)), Some(admitted)) = (&self.model, &mut self.admitted) else {
            unreachable!("it was admitted")
        };
        let (decoded, [timeout, _], wanted) =
            (Instant::now(), admitted.timeouts, std::mem::take(&mut admitted.wanted));
        let mut write = |results: &Values, is_last| {
            write(Answer { model, id: &self.request.id, wanted: &wanted, results, is_last })
        };
        let end = timeout.map(|timeout| self.start + timeout);
        let work = async {
            match parts.filter(|_| model.policy.is_decoupled) {
                Some(parts) => {
                    let (sender, receiver) = mpsc::channel(1);
                    admitted.job.options.parts = Some(sender);
                    let (run, write) = (admitted.run(&self.gateway, model), &mut write);
                    Box::pin(with_parts(run, receiver, |part| {
                        let written = write(&part, false);
                        async {
                            parts
                                .send(written?)
                                .await
                                .map_err(|_| Error::cancelled("The reader of the answer has gone."))
                        }
                    }))
                    .await
                }
                None => admitted.run(&self.gateway, model).await,
            }
        };
        let results = tokio::select! {
            biased;
            results = work => results,
            () = tasks::sleep_until(end) => Err(Error::deadline("")),
        };
        let answered = Instant::now();
        // Timers tick in milliseconds, so a worker may notice first.
        let results = results.map_err(|error| match timeout {
            Some(timeout) if error.code == Code::DeadlineExceeded && end <= Some(answered) => {
                Error::deadline(format!("The request's timeout of {} s expired.", seconds(timeout)))
            }
            _ => error,
        });
        let written = results.and_then(|results| {
            model.sizes.note(total_size(&admitted.job.order.inputs), total_size(&results));
            write(&results, true)
        });
        if written.is_ok() {
            let (times, end) = (admitted.job.report.times, Instant::now());
            model.statistics.lock().succeeded(
                admitted.rows,
                times,
                end - self.start,
                decoded - self.start,
                end - answered,
            );
        }
        self.outcome = Some(written.as_ref().map(drop).map_err(Error::clone));
        written
    }
}

impl<'a> Answer<'a> {
    fn reply(self) -> Result<Reply<'a>> {
        let Self { model, id, wanted, results, is_last } = self;
        Ok(Reply { model, id, outputs: answer(wanted, results, model)?, is_last })
    }
}

/// Gives what `work` does, once each part that it has sent has been taken. An error of `take` ends it.
pub(super) async fn with_parts<T, P, F: Future<Output = Result<()>>>(
    work: impl Future<Output = Result<T>>,
    mut parts: mpsc::Receiver<P>,
    mut take: impl FnMut(P) -> F,
) -> Result<T> {
    let mut work = std::pin::pin!(work);
    let outcome = loop {
        tokio::select! {
            biased;
            Some(part) = parts.recv() => take(part).await?,
            outcome = &mut work => break outcome,
        }
    };
    while let Ok(part) = parts.try_recv() {
        take(part).await?;
    }
    outcome
}

impl Drop for Inference {
    fn drop(&mut self) {
        let (gateway, now) = (&self.gateway, Instant::now());
        let error = self.outcome.take().map_or_else(
            // The client's clock runs out a moment before this one.
            || match self.deadline {
                Some(deadline) if now + Duration::from_millis(10) > deadline => Some(Error::deadline("")),
                _ => Some(Error::cancelled("")),
            },
            Result::err,
        );
        let report = self.admitted.take().map(|Admitted { job, ticket, .. }| {
            let is_typical = error.is_none() && job.report.attempts <= 1;
            let compute = is_typical.then(|| Duration::from_nanos(job.report.times.compute_ns));
            ticket.inspect(|ticket| gateway.admission.lock().leave(ticket, compute, now));
            job.report
        });
        match (&error, &self.model) {
            (Some(error), Some((model, _))) => {
                model.statistics.lock().failed(error, report.is_some(), now - self.start);
            }
            (Some(error), None) => *gateway.unserved.lock().entry(error.code).or_default() += 1,
            (None, _) if !gateway.settings.reports_successes && !self.traced => return,
            (None, _) => {}
        }
        if self.parent.is_some() {
            return; // its client's request has the line in the log, and the trace
        }
        let (ended, left_out) = &mut *gateway.ended.lock();
        if ended.len() == MOST_ENDED {
            *left_out += 1;
            return;
        }
        ended.push(Ended {
            model: self.request.model.chars().take(200).collect(),
            client_id: self.request.id.chars().take(200).collect(),
            version: self.model.as_ref().map(|(model, _)| model.plan.wiring.version.clone()),
            trace_context: std::mem::take(&mut self.trace_context),
            traced: self.traced,
            start_ns: now_ns() - (now - self.start).as_nanos() as i64,
            total: now - self.start,
            error,
            report: report.unwrap_or_default(),
        });
    }
}
