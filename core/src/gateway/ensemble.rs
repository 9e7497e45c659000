//! A model whose steps are other models. Each step is an inference of its own, with its own batches and retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::inference::{Gateway, Parent, with_parts};
use super::models::{Model, Port};
use super::request::{Input, Output, Parameters, Request};
use crate::error::{Error, Kind, Result};
use crate::execution::executor::{Job, Report};
use crate::execution::plan::Hold;
use crate::execution::sequences::Limits;
use crate::tensor::{Name, Value, Values, find};
use crate::wording::quoted;

/// After a worker could not fetch a tensor from another, all go through the gateway for this long.
const COPYING: Duration = Duration::from_secs(30);
/// Of one request. The steps after a decoupled one may run without end.
const MOST_SPANS: usize = 4096;

pub struct Step {
    pub model: String,
    /// Empty for its newest.
    pub version: String,
    /// The model's name for each tensor and the ensemble's, as for the outputs.
    pub inputs: Vec<(Name, Name)>,
    pub outputs: Vec<(Name, Name)>,
}

/// Its steps form no cycle, and of any two that are decoupled, one follows the other.
pub struct Ensemble {
    pub steps: Vec<Step>,
    copies_until: Mutex<Option<Instant>>,
}

impl Ensemble {
    pub fn new(steps: Vec<Step>) -> Self {
        Self { steps, copies_until: Mutex::default() }
    }

    /// The places of the steps that lead to these tensors.
    fn needed_for(&self, outputs: &[Name]) -> Vec<usize> {
        let mut needed: Vec<usize> = Vec::with_capacity(self.steps.len());
        loop {
            let is_used = |name: &Name| {
                outputs.contains(name) || needed.iter().any(|place| self.steps[*place].reads(name))
            };
            let is_next = |place: &usize| {
                !needed.contains(place) && self.steps[*place].outputs.iter().any(|(_, name)| is_used(name))
            };
            match (0..self.steps.len()).rfind(is_next) {
                Some(place) => needed.push(place),
                None => return needed,
            }
        }
    }
}

impl Step {
    fn reads(&self, tensor: &Name) -> bool {
        self.inputs.iter().any(|(_, name)| name == tensor)
    }

    fn follows(&self, other: &Self) -> bool {
        other.outputs.iter().any(|(_, name)| self.reads(name))
    }

    fn blame(&self, place: usize, error: Error) -> Error {
        Error {
            text: format!("Step {} ({}) of the ensemble failed: {error}", place + 1, quoted(&self.model)),
            ..error
        }
    }
}

impl Gateway {
    /// Whether every stage has a worker, of each step too. Fails if it takes no requests anyway.
    pub fn is_ready(&self, model: &Model) -> Result<bool> {
        self.is_ready_within(model, 0)
    }

    fn is_ready_within(&self, model: &Model, depth: usize) -> Result<bool> {
        let mut is_ready = self.executor.is_ready(&model.plan)?;
        for (place, step) in model.ensemble.iter().flat_map(|ensemble| ensemble.steps.iter().enumerate()) {
            check_nesting(depth)?;
            let own = self
                .find(&step.model, &step.version)
                .and_then(|model| self.is_ready_within(&model, depth + 1));
            let unready = |error| {
                Error::model(format!(
                    "Its step {} ({}) is not ready: {error}",
                    place + 1,
                    quoted(&step.model)
                ))
            };
            is_ready &= own.map_err(unready)?;
        }
        Ok(is_ready)
    }
}

/// The coordinator refuses a cycle, but between two of its catalogues a gateway may have an old ensemble and a new.
fn check_nesting(depth: usize) -> Result<()> {
    const DEEPEST: usize = 8;
    if depth < DEEPEST {
        Ok(())
    } else {
        Err(Error::model(format!("Ensembles may be nested at most {DEEPEST} deep.")))
    }
}

/// One request to an ensemble. It keeps the versions that its steps had when it came.
pub(super) struct Pipeline {
    models: Vec<(Arc<Model>, Hold)>,
    id: String,
    parameters: Parameters,
    parent: Parent,
}

/// One attempt at it.
struct Flow<'a> {
    pipeline: &'a Pipeline,
    gateway: &'a Arc<Gateway>,
    model: &'a Model,
    steps: &'a [Step],
    job: &'a Job,
    /// Whether tensors may stay on their workers. If one is then lost, all must be run again.
    keeps: bool,
    report: Mutex<Report>,
}

impl Pipeline {
    pub fn new(
        gateway: &Gateway,
        ensemble: &Ensemble,
        id: String,
        parameters: Parameters,
        mut parent: Parent,
    ) -> Result<Self> {
        check_nesting(parent.ensembles)?;
        parent.ensembles += 1;
        let catalogue = gateway.catalogue.read();
        let held = |(place, step): (usize, &Step)| {
            let model =
                catalogue.find(&step.model, &step.version).map_err(|error| step.blame(place, error))?;
            Ok((model.clone(), model.plan.hold()))
        };
        Ok(Self {
            models: ensemble.steps.iter().enumerate().map(held).collect::<Result<_>>()?,
            id,
            parameters,
            parent,
        })
    }

    pub fn at_once(&self) -> usize {
        self.models.iter().map(|(model, _)| model.at_once().max(1)).sum()
    }

    /// Its own sequences only keep the order of steps, and so end no sooner than those of its models.
    pub fn sequence_limits(&self) -> Option<Limits> {
        let all = self.models.iter().filter_map(|(model, _)| model.policy.sequences);
        all.reduce(|one, other| Limits { idle: one.idle.max(other.idle), most: one.most.max(other.most) })
    }

    pub fn run<'a>(
        &'a self,
        gateway: &'a Arc<Gateway>,
        model: &'a Model,
        job: &'a mut Job,
    ) -> BoxFuture<'a, Result<Values>> {
        let ensemble = model.ensemble.as_ref().expect("only an ensemble has a pipeline");
        let may_repeat = !model.policy.is_decoupled && self.sequence_limits().is_none();
        let mut keeps = may_repeat && ensemble.copies_until.lock().is_none_or(|until| until < Instant::now());
        Box::pin(async move {
            loop {
                let flow = Flow {
                    pipeline: self,
                    gateway,
                    model,
                    steps: &ensemble.steps,
                    job,
                    keeps,
                    report: Mutex::default(),
                };
                let outcome =
                    flow.run(ensemble.needed_for(&job.order.outputs), job.order.inputs.clone()).await;
                job.report = flow.report.into_inner();
                match outcome {
                    Err(error) if error.kind == Kind::Unfetched && keeps => {
                        (*ensemble.copies_until.lock(), keeps) = (Some(Instant::now() + COPYING), false);
                    }
                    outcome => return outcome,
                }
            }
        })
    }
}

impl Flow<'_> {
    /// Runs these steps, each as soon as those before it have answered. Gives the last answer.
    fn run(&self, mut waiting: Vec<usize>, mut tensors: Values) -> BoxFuture<'_, Result<Values>> {
        Box::pin(async move {
            let (mut running, mut unfinished) = (FuturesUnordered::new(), waiting.clone());
            let is_free = |place: usize, unfinished: &[usize]| {
                !unfinished.iter().any(|other| self.steps[place].follows(&self.steps[*other]))
            };
            loop {
                let starts = |place: &mut usize| {
                    is_free(*place, &unfinished) && !self.model_of(*place).policy.is_decoupled
                };
                for place in waiting.extract_if(.., starts).collect::<Vec<_>>() {
                    running.push(
                        self.ask(place, self.request_for(place, &tensors), None)
                            .map(move |outputs| (place, outputs)),
                    );
                }
                tensors.retain(|(name, _)| {
                    self.job.order.outputs.contains(name)
                        || waiting.iter().any(|place| self.steps[*place].reads(name))
                });
                let Some((place, outputs)) = running.next().await else { break };
                tensors.extend(outputs?);
                unfinished.retain(|other| *other != place);
            }
            match waiting.iter().position(|place| is_free(*place, &waiting)) {
                Some(position) => self.run_for_each_answer(waiting.remove(position), waiting, tensors).await,
                None => Ok(tensors),
            }
        })
    }

    /// Runs the rest once for each answer of a decoupled step, in their order.
    async fn run_for_each_answer(&self, place: usize, rest: Vec<usize>, tensors: Values) -> Result<Values> {
        let (sender, receiver) = mpsc::channel(1);
        let go_on = async |answer: Values| match answer.is_empty() {
            true => Ok(answer),
            false => self.run(rest.clone(), [tensors.clone(), answer].concat()).await,
        };
        let pass_on = async |part| {
            let (outputs, gone) =
                (go_on(part).await?, || Error::cancelled("The reader of the answer has gone."));
            match &self.job.options.parts {
                _ if outputs.is_empty() => Ok(()),
                Some(parts) => parts.send(outputs).await.map_err(|_| gone()),
                None => Err(self.steps[place].blame(place, Error::model("It has become decoupled."))),
            }
        };
        let last =
            with_parts(self.ask(place, self.request_for(place, &tensors), Some(&sender)), receiver, |part| {
                pass_on(part)
            });
        go_on(last.await?).await
    }

    fn model_of(&self, place: usize) -> &Arc<Model> {
        &self.pipeline.models[place].0
    }

    /// A tensor that an earlier step has left out is left out of it too.
    fn request_for(&self, place: usize, tensors: &Values) -> Request {
        let (step, Pipeline { id, parameters, .. }) = (&self.steps[place], self.pipeline);
        let input = |(own, name): &(Name, Name)| {
            Input::of(own, fitted(find(tensors, name)?, self.model_of(place).input(own).ok()))
        };
        Request {
            model: step.model.clone(),
            version: step.version.clone(),
            id: id.clone(),
            parameters: parameters.clone(),
            inputs: step.inputs.iter().filter_map(input).collect(),
            outputs: step
                .outputs
                .iter()
                .map(|(own, _)| Output { name: own.to_string(), ..Output::default() })
                .collect(),
            ..Request::default()
        }
    }

    /// Its answers have the ensemble's names.
    async fn ask(
        &self,
        place: usize,
        request: Request,
        parts: Option<&mpsc::Sender<Values>>,
    ) -> Result<Values> {
        let (step, start) = (&self.steps[place], Instant::now());
        let kept =
            step.outputs.iter().filter(|(_, name)| self.may_stay(place, name)).map(|(own, _)| own.clone());
        let parent = Parent {
            model: Some(self.model_of(place).clone()),
            kept: kept.collect(),
            ..self.pipeline.parent.clone()
        };
        let renamed = |outputs: Values| {
            let named = |(own, name): &(Name, Name)| {
                let port =
                    self.model.outputs.iter().find(|port| port.tensor == *name && port.reshape.is_none());
                Some((name.clone(), fitted(find(&outputs, own)?, port)))
            };
            step.outputs.iter().filter_map(named).collect::<Values>()
        };
        let inference = self.gateway.begin_for(parent, request);
        let (outcome, mut report) = match parts {
            None => inference.run_for_parent(None).await,
            Some(parts) => {
                self.job.release(); // the next step of its sequence can no longer overtake it
                let (sender, receiver) = mpsc::channel(1);
                let send =
                    |part| parts.send(renamed(part)).map(|sent| sent.map_err(|_| Error::cancelled("")));
                with_parts(inference.run_for_parent(Some(&sender)).map(Ok), receiver, send).await?
            }
        };
        let mut own = self.report.lock();
        own.attempts = own.attempts.max(report.attempts);
        own.times.queue_ns += report.times.queue_ns;
        own.times.compute_ns += report.times.compute_ns;
        report.spans.truncate(MOST_SPANS.saturating_sub(own.spans.len()));
        own.spans.append(&mut report.spans);
        let outputs = outcome.map_err(|error| step.blame(place, error))?;
        self.model.statistics.lock().stepped(place, start.elapsed());
        Ok(renamed(outputs))
    }

    /// The gateway needs a tensor's bytes to answer with it, and to join or split batches.
    fn may_stay(&self, producer: usize, tensor: &Name) -> bool {
        let needs_no_bytes = |place| {
            let model = self.model_of(place);
            model.ensemble.is_none()
                && model.batcher.as_ref().is_none_or(|batcher| batcher.rules.most_rows.is_none())
        };
        // An output that is its graph's own input never reaches a worker.
        let is_given_back = |place: usize| {
            let model = self.model_of(place);
            let own = self.steps[place].inputs.iter().filter(|(_, name)| name == tensor);
            let mut ports = own.filter_map(|(own, _)| model.input(own).ok());
            model.is_graph()
                && ports.any(|input| model.outputs.iter().any(|output| output.tensor == input.tensor))
        };
        let mut readers = (0..self.steps.len()).filter(|place| self.steps[*place].reads(tensor));
        self.keeps
            && !self.job.order.outputs.contains(tensor)
            && needs_no_bytes(producer)
            && readers.all(|place| needs_no_bytes(place) && !is_given_back(place))
    }
}

/// As Triton does, it adds or strips a batch of one between a model that takes batches and one that does not.
fn fitted(value: &Value, port: Option<&Port>) -> Value {
    let rank = port.and_then(|port| port.shape.as_ref()).map(Vec::len);
    match value.form().map(|(_, shape)| shape).zip(rank) {
        Some((shape, rank)) if shape.len() + 1 == rank => value.clone().reshaped([&[1], shape].concat()),
        Some(([1, rest @ ..], rank)) if rest.len() == rank => value.clone().reshaped(rest.into()),
        _ => value.clone(),
    }
}
