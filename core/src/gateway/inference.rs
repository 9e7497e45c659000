//! One inference, from a parsed request to its reply, however it came.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::admission::{Admission, Ticket};
use super::inputs::check_inputs;
use super::models::{Catalogue, Model, TimeoutLimits};
use super::outputs::{Wanted, answer, tensors_of, wanted_outputs};
use super::regions::Regions;
use super::request::{Reply, Request};
use super::sampling::Sampling;
use crate::error::{Code, Error, Result};
use crate::execution::executor::{Executor, Job, Options, Report};
use crate::execution::plan::Hold;
use crate::execution::retry::Retry;
use crate::execution::sequences::{Sequences, Start, Turn};
use crate::execution::span::now_ns;
use crate::tasks;
use crate::tensor::{Name, Values, rows_of, total_size};
use crate::wording::seconds;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(10_000_000);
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
    catalogue: RwLock<Catalogue>,
    ended: Mutex<(Vec<Ended>, u64)>,
}

/// A request that has been checked and admitted. However it ends, it is counted when it is dropped.
pub struct Inference {
    gateway: Arc<Gateway>,
    request: Request,
    trace_context: [String; 2],
    traced: bool,
    start: Instant,
    deadline: Option<Instant>,
    model: Option<(Arc<Model>, Hold)>,
    admitted: Option<Admitted>,
    outcome: Option<Result<()>>,
}

struct Admitted {
    job: Job,
    wanted: Vec<Wanted>,
    ticket: Ticket,
    turn: Option<Turn<Arc<Model>>>,
    /// The request's own limits on all of it, and on its wait in the queue.
    timeouts: [Option<Duration>; 2],
}

impl Gateway {
    pub fn new(executor: Arc<Executor>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            settings,
            sequences: Sequences::new(executor.clone()),
            executor,
            regions: Regions::new(settings.allow_client_shm),
            admission: Mutex::new(Admission::new(settings.max_queue, settings.max_queue_bytes)),
            unserved: Mutex::default(),
            catalogue: RwLock::default(),
            ended: Mutex::default(),
        })
    }

    pub fn offer(&self, catalogue: Catalogue) {
        self.admission.lock().share_among(&catalogue.names().cloned().collect::<Vec<_>>());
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
        let (gateway, start) = (self.clone(), Instant::now());
        let mut inference = Inference {
            gateway,
            request,
            trace_context,
            traced,
            start,
            deadline,
            model: None,
            admitted: None,
            outcome: None,
        };
        if let Err(error) = inference.admit() {
            inference.outcome = Some(Err(error));
        }
        inference
    }
}

impl Inference {
    /// The names by which its client knows it.
    pub fn names(&self) -> (String, String) {
        (self.request.model.clone(), self.request.id.clone())
    }

    /// Its model and the bytes of its inputs, unless it was refused.
    pub fn demand(&self) -> Option<(Arc<Model>, usize)> {
        let admitted = self.admitted.as_ref().filter(|_| self.outcome.is_none())?;
        Some((self.model.as_ref()?.0.clone(), total_size(&admitted.job.order.inputs)))
    }

    /// `write` turns the reply into what is sent.
    pub async fn run<T>(mut self, write: impl FnOnce(Reply<'_>) -> Result<T>) -> Result<T> {
        if let Some(Err(refusal)) = &self.outcome {
            return Err(refusal.clone());
        }
        let (Some((model, _)), Some(admitted)) = (&self.model, &mut self.admitted) else {
            unreachable!("it was admitted")
        };
        let (decoded, [timeout, _]) = (Instant::now(), admitted.timeouts);
        let rows = model
            .policy
            .max_batch
            .filter(|most| *most > 0)
            .map_or(1, |_| rows_of(&admitted.job.order.inputs).max(1));
        let end = timeout.map(|timeout| self.start + timeout);
        let results = tokio::select! {
            biased;
            results = admitted.run(&self.gateway.executor, model, rows) => results,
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
            write(Reply { model, id: &self.request.id, outputs: answer(&admitted.wanted, &results, model)? })
        });
        if written.is_ok() {
            let (times, end) = (admitted.job.report.times, Instant::now());
            model.statistics.lock().succeeded(
                rows,
                times,
                end - self.start,
                decoded - self.start,
                end - answered,
            );
        }
        self.outcome = Some(written.as_ref().map(drop).map_err(Error::clone));
        written
    }

    fn admit(&mut self) -> Result<()> {
        let (gateway, request) = (&*self.gateway, &mut self.request);
        let step = request.parameters.step()?;
        let continued = step.as_ref().filter(|step| step.start == Start::No);
        let held = |model: &Arc<Model>| (model.clone(), model.plan.hold());
        let (model, _) = self.model.insert(
            match continued
                .and_then(|step| gateway.sequences.member(&request.model, &request.version, &step.id))
            {
                Some(model) => held(&model),
                None => held(gateway.catalogue.read().find(&request.model, &request.version)?),
            },
        );
        let inputs = check_inputs(request, model, &gateway.regions, gateway.settings.max_request_bytes)?;
        let (wanted, policy) = (wanted_outputs(&request.outputs, model, &gateway.regions)?, &model.policy);
        let priority = Some(request.parameters.whole_number("priority")?).filter(|priority| *priority > 0);
        let asked = Duration::from_micros(request.parameters.whole_number("timeout")?);
        let asked = |limits| {
            Some(asked).filter(|asked| {
                !asked.is_zero() && *asked < LONGEST_TIMEOUT && policy.timeout_limits == limits
            })
        };
        let timeouts = [
            asked(TimeoutLimits::Request),
            asked(TimeoutLimits::Queue).into_iter().chain(policy.default_timeout).min(),
        ];
        let options = Options {
            deadline: timeouts[0].map(|timeout| self.start + timeout).into_iter().chain(self.deadline).min(),
            priority: priority.unwrap_or(policy.default_priority),
            retry: Retry::Served,
            traced: self.traced,
            ..Options::default()
        };

        // Whatever it keeps while it waits counts in the queue, or padding would be held outside every limit.
        (request.parameters, request.outputs) = Default::default();
        let (plan, size) = (&model.plan, (total_size(&inputs) + request.id.len()).max(request.buffer_bytes));
        let at_once =
            plan.workers() * model.batcher.as_ref().and_then(|batcher| batcher.rules.most_rows).unwrap_or(1);
        // The wait that admission expects is that of the whole queue, which a priority of its own may pass.
        let deadline = options.deadline.filter(|_| options.priority == policy.default_priority);
        let ticket =
            gateway.admission.lock().enter(&plan.wiring.model, size, at_once, deadline, self.start)?;
        let job = Job::new(plan.clone(), inputs, tensors_of(&wanted, model), options);
        let admitted = self.admitted.insert(Admitted { job, wanted, ticket, turn: None, timeouts });
        if let Some((step, limits)) = step.zip(policy.sequences) {
            let siblings = model.sequence_models.iter().map(|name| gateway.find(name, &plan.wiring.version));
            let members = match &model.sequence_models[..] {
                _ if step.start == Start::No => Vec::new(),
                [] => vec![model.clone()],
                _ => siblings.collect::<Result<_>>()?,
            };
            let members = members.into_iter().map(|member| (member.plan.clone(), member)).collect();
            admitted.turn = Some(gateway.sequences.enter(plan, &step, limits, members)?);
        }
        Ok(())
    }
}

impl Admitted {
    async fn run(&mut self, executor: &Executor, model: &Model, rows: usize) -> Result<Values> {
        let results = match (&model.batcher, self.turn.take()) {
            (Some(batcher), _) => return Box::pin(batcher.run(&mut self.job, self.timeouts[1])).await,
            (None, Some(turn)) => Box::pin(turn.run(&mut self.job)).await?,
            (None, None) => executor.run(&mut self.job).await?,
        };
        model.statistics.lock().ran(rows, self.job.report.times.compute_ns);
        Ok(results)
    }
}

impl Drop for Inference {
    fn drop(&mut self) {
        let (gateway, now) = (&self.gateway, Instant::now());
        let error = self.outcome.take().map_or_else(
            // The client's clock runs out a moment before this one.
            || match self.deadline {
                Some(deadline) if now + Duration::from_millis(10) > deadline => Some(Error::deadline("")),
                _ => Some(Error::new(Code::Cancelled, "")),
            },
            Result::err,
        );
        let report = self.admitted.take().map(|Admitted { job, ticket, .. }| {
            let is_typical = error.is_none() && job.report.attempts <= 1;
            gateway.admission.lock().leave(
                &ticket,
                is_typical.then(|| Duration::from_nanos(job.report.times.compute_ns)),
                now,
            );
            job.report
        });
        match (&error, &self.model) {
            (Some(error), Some((model, _))) => model.statistics.lock().failed(error.code, now - self.start),
            (Some(error), None) => *gateway.unserved.lock().entry(error.code).or_default() += 1,
            (None, _) if !gateway.settings.reports_successes && !self.traced => return,
            (None, _) => {}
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
