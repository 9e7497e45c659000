//! The sequences of models that keep state. Each stays on one route, where that state is.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::executor::{Executor, Job, Placement};
use super::message::SequenceStep;
use super::plan::{Plan, Replicas};
use super::retry::Retry;
use crate::error::{Code, Error, Kind, Result};
use crate::tensor::{Name, Values, find};
use crate::wording::{quoted, seconds};

/// Hosts know a sequence by its driver and its number, and a driver has several `Sequences`: a gateway keeps its
/// clients' apart from those of text generation.
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

impl fmt::Display for SequenceId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Text(text) => quoted(text).fmt(formatter),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Yes,
    No,
    /// For a caller in this process, whose sequences never expire: an id that is not known is a new one.
    IfNew,
}

/// A request's place in a sequence.
#[derive(Clone, Debug)]
pub struct Step {
    pub id: SequenceId,
    pub start: Start,
    pub ends: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub idle: Duration,
    /// For each plan.
    pub most: usize,
}

/// A model that a sequence belongs to, with whatever its caller needs to find it by again.
pub type Member<T> = (Arc<Plan>, T);

struct Sequence<T> {
    id: SequenceId,
    /// There are several where the signatures of one file share variables.
    members: Vec<Member<T>>,
    idle: Duration,
    /// For each member that has run a step.
    routes: HashMap<Name, Replicas>,
    /// The shared variables that its steps have set.
    variables: Values,
    /// Those that are running or waiting.
    steps: usize,
    latest_step: Option<oneshot::Receiver<()>>,
    last_used: Instant,
    is_closed: bool,
    /// Why its state is gone. It stays known until it ends or is idle, so that its client is told.
    loss: Option<String>,
}

struct State<T> {
    /// By the number that hosts know each by. A client's id may be used again, and that never is.
    all: HashMap<u64, Sequence<T>>,
    /// By model and id. Each version may have one.
    open: HashMap<(Name, SequenceId), Vec<u64>>,
    /// The latest of each model and id that has ended, while it still has steps.
    closing: HashMap<(Name, SequenceId), u64>,
    by_host: HashMap<Name, usize>,
    /// Those that have ended, and whose hosts are yet to be told.
    freed: Vec<(u64, Sequence<T>)>,
}

pub struct Sequences<T> {
    executor: Arc<Executor>,
    state: Mutex<State<T>>,
}

/// A step's place in line. If it is dropped before it has succeeded, the sequence's state is lost.
pub struct Turn<T> {
    sequences: Arc<Sequences<T>>,
    number: u64,
    start: Start,
    previous: Option<oneshot::Receiver<()>>,
    /// The next step waits until this is dropped.
    done: Option<oneshot::Sender<()>>,
    has_succeeded: bool,
}

impl<T: Clone> Sequences<T> {
    pub fn new(executor: Arc<Executor>) -> Arc<Self> {
        let (all, open, closing, by_host, freed) = Default::default();
        let state = State { all, open, closing, by_host, freed };
        Arc::new(Self { executor, state: Mutex::new(state) })
    }

    /// A sequence ends on the version that it began on, be that still offered or not.
    pub fn member(&self, model: &str, version: &str, id: &SequenceId) -> Option<T> {
        let state = self.state.lock();
        let members = &state.all[&state.find(model, version, id)?].members;
        members.iter().find(|(plan, _)| *plan.wiring.model == *model).map(|(_, own)| own.clone())
    }

    /// Steps run in the order of the calls to this. `members` are those of a sequence that starts.
    pub fn enter(
        self: &Arc<Self>,
        plan: &Plan,
        step: &Step,
        limits: Limits,
        members: Vec<Member<T>>,
    ) -> Result<Turn<T>> {
        self.change(|state| {
            let number = match (state.find(&plan.wiring.model, &plan.wiring.version, &step.id), step.start) {
                (Some(number), Start::No | Start::IfNew) => number,
                (_, Start::Yes | Start::IfNew) => state.start(plan, &step.id, limits, members)?,
                (None, Start::No) => {
                    return Err(Error::input(format!(
                        "{} has no sequence {}: it has ended, or was idle for over {} s. \
                         A first request must set sequence_start.",
                        quoted(&plan.wiring.model),
                        step.id,
                        seconds(limits.idle),
                    )));
                }
            };
            let (sequence, (done, ended)) = (state.get(number), oneshot::channel());
            sequence.steps += 1;
            let previous = sequence.latest_step.replace(ended);
            if step.ends {
                state.close(number);
            }
            Ok(Turn {
                sequences: self.clone(),
                number,
                start: step.start,
                previous,
                done: Some(done),
                has_succeeded: false,
            })
        })
    }

    pub fn end(&self, plan: &Plan, id: &SequenceId) {
        self.change(|state| {
            if let Some(number) = state.find(&plan.wiring.model, &plan.wiring.version, id) {
                state.close(number);
            }
        });
    }

    /// Ends those that are idle, and those of models that are gone.
    pub fn expire(&self, is_offered: impl Fn(&str) -> bool) {
        let is_due = |sequence: &Sequence<T>| {
            (sequence.steps == 0 && sequence.last_used.elapsed() > sequence.idle)
                || !sequence.members.iter().any(|(plan, _)| is_offered(&plan.wiring.model))
        };
        self.change(|state| state.close_where(is_due));
    }

    /// Those that hold some sequence's state.
    pub fn hosts(&self) -> Vec<Name> {
        self.state.lock().by_host.keys().cloned().collect()
    }
}

impl<T> Sequences<T> {
    /// Hosts are told of ends after the lock is released: one in this process then drops a workload's state,
    /// which may run code of its own.
    fn change<R>(&self, work: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut state = self.state.lock();
        let (outcome, freed) = (work(&mut state), std::mem::take(&mut state.freed));
        drop(state);
        for (number, sequence) in freed {
            sequence.hosts().for_each(|host| self.executor.end_sequence(number, host));
        }
        outcome
    }
}

impl<T> Sequence<T> {
    fn hosts(&self) -> impl Iterator<Item = &Name> {
        self.routes.values().flat_map(|route| route.iter().flatten())
    }
}

impl<T> State<T> {
    fn start(
        &mut self,
        plan: &Plan,
        id: &SequenceId,
        limits: Limits,
        members: Vec<Member<T>>,
    ) -> Result<u64> {
        for (member, _) in &members {
            if let Some(earlier) = self.find(&member.wiring.model, &member.wiring.version, id) {
                self.close(earlier);
            }
        }
        if plan.sequences() >= limits.most {
            // The clients of lost ones may well have gone on under new ids, for which there must be room.
            let is_own = |(member, _): &Member<T>| member.wiring.model == plan.wiring.model;
            self.close_where(|sequence| sequence.loss.is_some() && sequence.members.iter().any(is_own));
        }
        if plan.sequences() >= limits.most {
            let (model, most) = (quoted(&plan.wiring.model), limits.most);
            let text = format!("{model} has its limit of {most} sequences; end one, or try again later.");
            return Err(Error::limit(text));
        }
        // A program knows a sequence only by its id, so one that has the id of another comes after that.
        let earlier = self.closing.get(&(plan.wiring.model.clone(), id.clone())).copied();
        let latest_step = earlier.and_then(|earlier| self.get(earlier).latest_step.take());
        let number = NEXT_NUMBER.fetch_add(1, SeqCst);
        for (member, _) in &members {
            member.sequences.fetch_add(1, SeqCst);
            self.open.entry((member.wiring.model.clone(), id.clone())).or_default().push(number);
        }
        let sequence = Sequence {
            id: id.clone(),
            members,
            idle: limits.idle,
            routes: HashMap::new(),
            variables: Values::new(),
            steps: 0,
            latest_step,
            last_used: Instant::now(),
            is_closed: false,
            loss: None,
        };
        self.all.insert(number, sequence);
        Ok(number)
    }

    fn close_where(&mut self, is_due: impl Fn(&Sequence<T>) -> bool) {
        let due = self.all.iter().filter(|(_, sequence)| !sequence.is_closed && is_due(sequence));
        for number in due.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.close(number);
        }
    }

    fn close(&mut self, number: u64) {
        let sequence = self.all.get_mut(&number).expect("an open sequence is known");
        sequence.is_closed = true;
        for (member, _) in &sequence.members {
            let key = (member.wiring.model.clone(), sequence.id.clone());
            let versions = self.open.entry(key.clone()).or_default();
            versions.retain(|other| *other != number);
            if versions.is_empty() {
                self.open.remove(&key);
            }
            self.closing.insert(key, number);
        }
        self.free_if_done(number);
    }

    fn free_if_done(&mut self, number: u64) {
        if !self.get(number).is_closed || self.get(number).steps > 0 {
            return;
        }
        let sequence = self.all.remove(&number).expect("it was just there");
        for host in sequence.hosts() {
            if self.by_host.get_mut(host).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
                self.by_host.remove(host);
            }
        }
        for (member, _) in &sequence.members {
            member.sequences.fetch_sub(1, SeqCst);
            let key = (member.wiring.model.clone(), sequence.id.clone());
            if self.closing.get(&key) == Some(&number) {
                self.closing.remove(&key);
            }
        }
        self.freed.push((number, sequence));
    }

    /// With no version, the one that started last.
    fn find(&self, model: &str, version: &str, id: &SequenceId) -> Option<u64> {
        let is_meant =
            |number: &u64| version.is_empty() || *self.all[number].members[0].0.wiring.version == *version;
        self.open.get(&(model.into(), id.clone()))?.iter().copied().rfind(is_meant)
    }

    fn get(&mut self, number: u64) -> &mut Sequence<T> {
        self.all.get_mut(&number).expect("a sequence stays while it has steps")
    }
}

impl<T> Turn<T> {
    /// It has one attempt, since a second might find the state already moved on.
    pub async fn run(mut self, job: &mut Job) -> Result<Values> {
        self.await_previous().await;
        let (sequences, plan) = (self.sequences.clone(), job.order.plan.clone());
        let route = self.with(|sequence| match sequence.loss {
            Some(_) => Err(self.lost(sequence)),
            None => Ok(sequence.routes.get(&plan.wiring.model).cloned()),
        })?;
        job.options.sequence = Some(SequenceStep { number: self.number, continues: route.is_some() });
        job.options.retry = Retry::Never;
        job.options.placement = Placement::Only(match route {
            Some(route) => route,
            None => {
                sequences.executor.await_routes(&job.order, job.patience()).await?;
                self.choose_route(&plan, &job.options.placement)?
            }
        });
        self.add_variables(job);
        if job.options.parts.is_some() {
            job.hold_until_released(self.done.take());
        }
        let outcome = sequences.executor.run(job).await;
        // A program's state is its own affair, so its errors end nothing.
        self.has_succeeded = outcome.as_ref().is_err_and(|error| error.kind == Kind::Answered);
        let outputs = outcome.map_err(|error| {
            if error.code != Code::Unavailable || self.start == Start::IfNew || self.has_succeeded {
                return error;
            }
            self.with(|sequence| {
                sequence.loss = Some(format!("its worker failed ({})", error.text.trim_end_matches('.')));
                self.lost(sequence)
            })
        })?;
        for (before, after) in &plan.wiring.shared_variables {
            if let Some(value) = after.as_ref().and_then(|after| find(&outputs, after)) {
                let value = value.copied(); // it may be leased from its worker
                self.with(|sequence| {
                    sequence.variables.retain(|(name, _)| name != before);
                    sequence.variables.push((before.clone(), value));
                });
            }
        }
        self.has_succeeded = true;
        Ok(outputs)
    }

    /// For an ensemble. It only keeps the order, since its models have the state and know if that is lost.
    pub async fn await_order(&mut self, job: &Job) {
        self.await_previous().await;
        self.has_succeeded = true;
        job.hold_until_released(self.done.take());
    }

    async fn await_previous(&mut self) {
        if let Some(previous) = self.previous.take() {
            let _ = previous.await;
        }
    }

    /// For each stage, the healthy host that has the fewest sequences, unless the job names a replica.
    fn choose_route(&self, plan: &Plan, placement: &Placement) -> Result<Replicas> {
        let (executor, state) = (&self.sequences.executor, &mut *self.sequences.state.lock());
        let rank = |host: &&Name| {
            (!executor.links().contains(host), !executor.is_healthy(host), state.by_host.get(*host).copied())
        };
        let best = |hosts: &Vec<Name>| {
            let named = if let Placement::Nth(place) = placement { hosts.get(*place) } else { None };
            named.or_else(|| hosts.iter().min_by_key(rank)).into_iter().cloned().collect()
        };
        let route: Replicas = plan.replicas()?.iter().map(best).collect();
        for host in route.iter().flatten() {
            *state.by_host.entry(host.clone()).or_default() += 1;
        }
        state.get(self.number).routes.insert(plan.wiring.model.clone(), route.clone());
        Ok(route)
    }

    fn add_variables(&self, job: &mut Job) {
        let order = Arc::get_mut(&mut job.order).expect("the job has had no attempt yet");
        for (before, after) in &order.plan.wiring.shared_variables {
            let value = self.with(|sequence| find(&sequence.variables, before).cloned());
            order.inputs.extend(value.map(|value| (before.clone(), value)));
            order.outputs.extend(after.clone());
        }
    }

    fn with<R>(&self, work: impl FnOnce(&mut Sequence<T>) -> R) -> R {
        work(self.sequences.state.lock().get(self.number))
    }

    fn lost(&self, Sequence { id, loss, .. }: &Sequence<T>) -> Error {
        Error::model(match (self.start, loss) {
            (Start::Yes | Start::No, Some(reason)) => {
                format!("The state of sequence {id} is lost, since {reason}. Start it again.")
            }
            _ => "A step of this sequence failed, so its state is lost; end it and start again.".into(),
        })
    }
}

impl<T> Drop for Turn<T> {
    fn drop(&mut self) {
        self.sequences.change(|state| {
            let sequence = state.get(self.number);
            if !self.has_succeeded {
                sequence.loss.get_or_insert_with(|| "an earlier step failed, or was given up".into());
            }
            (sequence.steps, sequence.last_used) = (sequence.steps - 1, Instant::now());
            state.free_if_done(self.number);
        });
    }
}
