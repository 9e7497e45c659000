//! Answers programs' calls to other models.
//!
//! A program runs one batch at a time, so calls that lead in a circle would wait for each other for ever. The
//! gateway therefore learns which models call which, and a call that may close a circle borrows its program's turn.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Notify, mpsc};

use super::inference::{Gateway, Inference, Parent, with_parts};
use super::json::parse_call_parameters;
use super::models::Catalogue;
use super::request::{Input, Output, Request};
use crate::error::{Error, Result};
use crate::execution::executor::{Executor, Report};
use crate::execution::message::{Call, Dependency, Link, Message, Payload, Producer, RequestId};
use crate::execution::span::Trace;
use crate::tasks::{self, Task};
use crate::tensor::{Name, Values};
use crate::wording::quoted;

const DEEPEST: u32 = 16;

struct Open {
    _task: Task<()>,
    /// Its program has taken the latest part.
    proceed: Arc<Notify>,
}

pub(super) struct Calls {
    gateway: Weak<Gateway>,
    open: Mutex<FxHashMap<RequestId, Open>>,
    /// For each model, those that it has called or has as steps.
    dependencies: RwLock<FxHashMap<Name, FxHashSet<Name>>>,
}

impl Calls {
    pub fn new(gateway: Weak<Gateway>, executor: &Executor) -> Arc<Self> {
        let calls = Arc::new(Self { gateway, open: Mutex::default(), dependencies: RwLock::default() });
        let _ = executor.calls.set(Arc::downgrade(&calls) as Weak<dyn Link>);
        calls
    }

    pub fn follow(&self, catalogue: &Catalogue) {
        for model in catalogue.models() {
            let steps = model.ensemble.iter().flat_map(|ensemble| &ensemble.steps);
            steps.for_each(|step| self.note(&model.plan.wiring.model, &step.model));
        }
    }

    /// Whether a request to one model may cause a request to the other, or they are the same.
    pub fn leads_to(&self, from: &Name, to: &Name) -> bool {
        let (dependencies, mut reached, mut next) = (self.dependencies.read(), vec![from], 0);
        while let Some(name) = reached.get(next).copied().filter(|name| *name != to) {
            let further: Vec<_> = dependencies
                .get(name)
                .into_iter()
                .flatten()
                .filter(|other| !reached.contains(other))
                .collect();
            reached.extend(further);
            next += 1;
        }
        next < reached.len()
    }

    fn note(&self, caller: &str, model: &str) {
        if !self.dependencies.read().get(caller).is_some_and(|models| models.contains(model)) {
            self.dependencies.write().entry(caller.into()).or_default().insert(model.into());
        }
    }

    fn start(&self, gateway: Arc<Gateway>, id: RequestId, call: Call, payload: Payload) {
        let owner = gateway.for_call(&call.caller, &call.model);
        if call.asks_readiness {
            let (executor, driver) = (&gateway.executor, id.driver.clone());
            let message =
                match owner.find(&call.model, &call.version).and_then(|model| owner.is_ready(&model)) {
                    Ok(true) => Message::Result(id, Payload::default()),
                    unready => {
                        let error =
                            unready.err().unwrap_or(Error::unavailable("A worker is being replaced."));
                        Message::Failure { id, error, host: executor.id().clone(), spans: Vec::new() }
                    }
                };
            return executor.links().send(&driver, message);
        }
        if gateway.catalogue.read().contains(&call.model) {
            self.note(&call.caller, &call.model);
        }
        let (proceed, traced, takes_parts) =
            (Arc::<Notify>::default(), payload.trace.is_some(), call.takes_parts);
        let deadline = call
            .seconds_left
            .and_then(|left| Instant::now().checked_add(Duration::try_from_secs_f64(left.max(0.0)).ok()?));
        // It is admitted at once, so that the steps of a sequence keep the order of their calls.
        let inference = begin(&owner, call, payload.values, deadline, traced);
        let (own_id, own_proceed, mut open) = (id.clone(), proceed.clone(), self.open.lock());
        let task = tasks::spawn(async move {
            let (id, executor) = (own_id, &gateway.executor);
            let (outcome, Report { spans, .. }) = tokio::select! {
                biased;
                answer = async { answer(executor, &id, inference?, takes_parts, &own_proceed).await } => answer,
                () = tasks::sleep_until(deadline) => Err(Error::deadline("The deadline of the caller's request has passed.")),
            }
            .unwrap_or_else(|error| (Err(error), Report::default()));
            let message = match outcome {
                Ok(values) => {
                    let trace = traced.then(|| Trace::leaving(executor.id(), None, spans));
                    Message::Result(id.clone(), Payload { values, trace, ..Payload::default() })
                }
                Err(error) => Message::Failure { id: id.clone(), error, host: executor.id().clone(), spans },
            };
            executor.links().send(&id.driver, message);
            gateway.calls.open.lock().remove(&id);
        });
        open.insert(id, Open { _task: task, proceed });
    }
}

fn begin(
    gateway: &Arc<Gateway>,
    call: Call,
    inputs: Values,
    deadline: Option<Instant>,
    traced: bool,
) -> Result<Inference> {
    let Call { caller, model, version, outputs, id, parameters, priority, depth, .. } = call;
    if depth > DEEPEST {
        let (caller, model) = (quoted(&caller), quoted(&model));
        return Err(Error::limit(format!(
            "Calls between models may be nested {DEEPEST} deep, so {caller} cannot call {model}."
        )));
    }
    let request = Request {
        model,
        version,
        id,
        parameters: parse_call_parameters(&parameters)?,
        inputs: inputs.into_iter().filter_map(|(name, value)| Input::of(&name, value)).collect(),
        outputs: outputs.into_iter().map(|name| Output { name, ..Output::default() }).collect(),
        ..Request::default()
    };
    let parent =
        Parent { caller: Some(caller.into()), depth, deadline, priority, traced, ..Parent::default() };
    Ok(gateway.begin_for(parent, request))
}

async fn answer(
    executor: &Executor,
    id: &RequestId,
    inference: Inference,
    takes_parts: bool,
    proceed: &Notify,
) -> Result<(Result<Values>, Report)> {
    let (sender, receiver) = mpsc::channel(1);
    let work = async { Ok(inference.run_for_parent(takes_parts.then_some(&sender)).await) };
    let send = |values| async {
        let (producer, payload) = (
            Producer { host: executor.id().clone(), partition: 0 },
            Payload { values, ..Payload::default() },
        );
        executor.links().send(&id.driver, Message::Part(id.clone(), producer, payload));
        proceed.notified().await;
        Ok(())
    };
    with_parts(work, receiver, send).await
}

impl Link for Calls {
    fn send(&self, message: Message) {
        match (message, self.gateway.upgrade()) {
            (Message::Call(id, call, payload), Some(gateway)) => self.start(gateway, id, *call, payload),
            (Message::Dependency(Dependency { caller, model }), _) => self.note(&caller, &model),
            (Message::Proceed(id, _), _) => {
                _ = self.open.lock().get(&id).inspect(|open| open.proceed.notify_one())
            }
            (Message::Cancel(id), _) => drop(self.open.lock().remove(&id)),
            _ => {}
        }
    }

    fn peer_lost(&self, peer: &Name) {
        self.open.lock().retain(|id, _| id.driver != *peer);
    }
}
