//! Turns a request into a job for its model, and hands that to whatever schedules the model.

use std::sync::Arc;
use std::time::Duration;

use super::admission::Ticket;
use super::ensemble::Pipeline;
use super::inference::{Gateway, Inference, Parent};
use super::inputs::check_inputs;
use super::models::{Model, TimeoutLimits};
use super::outputs::{Wanted, tensors_of, wanted_outputs};
use super::request::{EMPTY_FINAL, Request};
use crate::error::{Error, Result};
use crate::execution::executor::{Job, Options};
use crate::execution::message::Envelope;
use crate::execution::retry::Retry;
use crate::execution::sequences::{SequenceId, Start, Step, Turn};
use crate::proto::link::envelope;
use crate::server::budget::Budget;
use crate::tensor::{Values, rows_of, total_size};
use crate::wording::quoted;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(10_000_000);

pub(super) struct Admitted {
    pub job: Job,
    pub wanted: Vec<Wanted>,
    pub rows: usize,
    /// Only a client's request has one. What it sets off is never refused half way.
    pub ticket: Option<Ticket>,
    /// The request's own limits on all of it, and on its wait in the queue.
    pub timeouts: [Option<Duration>; 2],
    at_once: usize,
    wants_empty_final: bool,
    turn: Option<Turn<Arc<Model>>>,
    pipeline: Option<Box<Pipeline>>,
}

impl Inference {
    pub(super) fn admit(&mut self) -> Result<()> {
        let (gateway, request, parent) = (&*self.gateway, &mut self.request, self.parent.as_deref());
        let step = request.parameters.step()?;
        let continued = step.as_ref().filter(|step| step.start == Start::No);
        let chosen =
            continued.and_then(|step| gateway.sequences.member(&request.model, &request.version, &step.id));
        let held = |model: &Arc<Model>| (model.clone(), model.plan.hold());
        let (model, _) =
            self.model.insert(match chosen.as_ref().or(parent.and_then(|parent| parent.model.as_ref())) {
                Some(model) => held(model),
                None => held(gateway.catalogue.read().find(&request.model, &request.version)?),
            });
        let (plan, policy) = (&model.plan, &model.policy);
        if policy.needs_sequence && step.is_none() {
            let name = quoted(&plan.wiring.model);
            return Err(Error::input(format!(
                "{name} keeps state, so a request to it must have a sequence_id other than 0 or an empty string."
            )));
        }
        let mut inputs = check_inputs(request, model, &gateway.regions, gateway.settings.max_request_bytes)?;
        let rows = policy.max_batch.filter(|most| *most > 0).map_or(1, |_| rows_of(&inputs).max(1));
        for control in &policy.controls {
            inputs.push((control.tensor.clone(), control.value_for(step.as_ref())?));
        }
        let wanted = wanted_outputs(&request.outputs, model, &gateway.regions)?;

        let priority = Some(request.parameters.whole_number("priority")?)
            .into_iter()
            .chain(parent.map(|parent| parent.priority))
            .find(|priority| *priority > 0);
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
        let mut options = Options {
            deadline: timeouts[0].map(|timeout| self.start + timeout).into_iter().chain(self.deadline).min(),
            priority: priority.unwrap_or(policy.default_priority),
            retry: Retry::Served,
            traced: self.traced,
            fills: policy.program_batch.filter(|(_, waits)| *waits).map_or(0, |(most, _)| most / rows),
            has_leased_inputs: parent.is_some(),
            ..Options::default()
        };
        if let Some(Parent { caller, kept, .. }) = parent {
            options.nested =
                caller.as_ref().is_some_and(|caller| gateway.calls.leads_to(&plan.wiring.model, caller));
            options.kept =
                kept.iter().filter_map(|name| Some(model.output(name).ok()?.tensor.clone())).collect();
        }
        if plan.wiring.is_program {
            let depth = parent.map_or(0, |parent| parent.depth);
            options.envelope = Some(Arc::new(envelope_of(request, step.as_ref(), rows, depth)?));
        }

        // Whatever it keeps while it waits counts in the queue, or padding would be held outside every limit.
        let wants_empty_final = request.parameters.flag(EMPTY_FINAL)?;
        let parameters = std::mem::take(&mut request.parameters);
        let kept_bytes = request.id.len() + if model.is_graph() { 0 } else { parameters.size() };
        let size = (total_size(&inputs) + kept_bytes).max(request.buffer_bytes);
        request.outputs = Vec::new();
        let pipeline = model.ensemble.as_ref().map(|ensemble| {
            let inherited = parent.cloned().unwrap_or_default();
            let parent = Parent {
                deadline: options.deadline,
                priority: options.priority,
                traced: self.traced,
                ..inherited
            };
            Pipeline::new(gateway, ensemble, request.id.clone(), parameters, parent).map(Box::new)
        });
        let pipeline = pipeline.transpose()?;
        let at_once = pipeline.as_ref().map_or(model.at_once(), |pipeline| pipeline.at_once());
        // The wait that admission expects is that of the whole queue, which a priority of its own may pass.
        let deadline =
            options.deadline.filter(|_| options.priority == policy.default_priority && !policy.is_decoupled);
        let enter =
            || gateway.admission.lock().enter(&plan.wiring.model, size, at_once, deadline, self.start);
        let ticket = parent.is_none().then(enter).transpose()?;

        let limits = pipeline.as_ref().map_or(policy.sequences, |pipeline| pipeline.sequence_limits());
        let job = Job::new(plan.clone(), inputs, tensors_of(&wanted, model), options);
        let admitted = self.admitted.insert(Admitted {
            job,
            wanted,
            rows,
            ticket,
            timeouts,
            at_once,
            wants_empty_final,
            turn: None,
            pipeline,
        });
        if let Some((step, limits)) = step.zip(limits) {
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

    /// How many of its model's requests can make progress together.
    pub fn at_once(&self) -> usize {
        self.admitted.as_ref().map_or(0, |admitted| admitted.at_once)
    }

    /// Keeps the connection that it came by on this gateway, if it is a step of a sequence.
    pub fn tying(self, connection: &Budget) -> Self {
        if self.admitted.as_ref().is_some_and(|admitted| admitted.turn.is_some()) {
            connection.note_sequence();
        }
        self
    }

    /// Whether its client is to be sent a last answer that has no outputs.
    pub fn wants_empty_final(&self) -> bool {
        self.admitted.as_ref().is_some_and(|admitted| admitted.wants_empty_final)
    }
}

impl Admitted {
    pub async fn run(&mut self, gateway: &Arc<Gateway>, model: &Model) -> Result<Values> {
        let job = &mut self.job;
        let results = match (&self.pipeline, &model.batcher, self.turn.take()) {
            (Some(pipeline), _, mut turn) => {
                if let Some(turn) = &mut turn {
                    turn.await_order(job).await;
                }
                pipeline.run(gateway, model, job).await?
            }
            (None, Some(batcher), _) => return Box::pin(batcher.run(job, self.timeouts[1])).await,
            (None, None, Some(turn)) => Box::pin(turn.run(job)).await?,
            (None, None, None) => gateway.executor.run(job).await?,
        };
        job.release();
        model.statistics.lock().ran(self.rows, job.report.times);
        Ok(results)
    }
}

fn envelope_of(request: &Request, step: Option<&Step>, rows: usize, depth: u32) -> Result<Envelope> {
    Ok(Envelope {
        id: request.id.clone(),
        parameters: request.parameters.custom_json()?,
        timeout_microseconds: request.parameters.whole_number("timeout")?,
        sequence_id: step.map(|step| match &step.id {
            SequenceId::Number(number) => envelope::SequenceId::Number(*number),
            SequenceId::Text(text) => envelope::SequenceId::Text(text.clone()),
        }),
        starts: step.is_some_and(|step| step.start == Start::Yes),
        ends: step.is_some_and(|step| step.ends),
        rows: rows as u64,
        depth,
    })
}
