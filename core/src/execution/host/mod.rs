//! The partition host: it joins each partition's inputs, queues its runs, and passes the results on.

mod batch;
mod calls;
mod exchange;
mod health;
mod parts;
mod run;
mod slots;
mod turn;

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustc_hash::{FxHashMap, FxHashSet};

use self::calls::Calls;
pub use self::calls::ModelCall;
pub use self::exchange::Exchange;
pub use self::health::Blockage;
use self::health::Health;
use self::slots::Slots;
pub(super) use self::turn::Turn;
use super::caller::Work;
use super::lane::{Lane, Place};
use super::message::{Event, Execute, Link, Links, Message, RequestId};
use super::program::{Program, Schedule};
use super::span::Span;
use super::threads::{Hooks, Threads};
use super::workload::{Memory, PartitionSpec, Workload};
use crate::error::{Error, Kind};
use crate::tasks;
use crate::tensor::{Name, total_size};
use crate::wording::quoted;

/// A gateway's own limits come first. These protect a worker that several share.
const MAX_QUEUED_RUNS: usize = 8192;
const MAX_QUEUED_BYTES: usize = 8 << 30;
/// A cancellation can overtake the tensors of its request, and the end of a sequence can overtake a step.
const REMEMBERED: usize = 1 << 14;
const REVIEW_PERIOD: Duration = Duration::from_millis(50);

/// A driver, and its number for the sequence.
type SequenceKey = (Name, u64);
/// A request, and one of its partitions.
type RunKey = (RequestId, u32);
/// It is given the spans of every run, and says whether it wants those of layers.
pub type Listener = (Arc<dyn Fn(&[Span]) + Send + Sync>, bool);

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub runs: u64,
    pub failures: u64,
    pub queue_ns: u64,
    pub compute_ns: u64,
    pub boundary_bytes: u64,
}

enum Body {
    Workload(Box<dyn Workload>),
    Program(Box<dyn Program>, Schedule, Arc<Slots>),
}

struct Partition {
    spec: PartitionSpec,
    body: Body,
    lane: Name,
    totals: Mutex<Totals>,
    sequences: Mutex<FxHashMap<SequenceKey, Kept>>,
}

struct Kept {
    /// None during a step.
    memory: Option<Memory>,
    /// The number of its latest step's request.
    request: u64,
}

/// A run that has all its inputs.
struct Queued {
    partition: Arc<Partition>,
    execute: Execute,
    ready: Instant,
    size: usize,
}

#[derive(Default)]
struct State {
    partitions: FxHashMap<(Name, u32), Arc<Partition>>,
    joining: BTreeMap<RunKey, Execute>,
    lanes: FxHashMap<Name, Lane<Queued>>,
    /// Where each run waits, for its cancellation.
    places: BTreeMap<RunKey, (Name, Place)>,
    /// The runs that have sent a part, and have not been told to proceed.
    parts_under_way: FxHashSet<RunKey>,
    /// The requests that programs have been given, and have not ended.
    open_exchanges: usize,
    calls: Calls,
    /// Those of its programs.
    slots: Vec<Weak<Slots>>,
    queued_runs: usize,
    queued_bytes: usize,
    cancelled: Recent<RequestId>,
    ended: Recent<SequenceKey>,
    is_reviewing: bool,
    health: Health,
    listener: Option<Listener>,
}

pub struct Settings {
    /// The backend's.
    pub name: Name,
    /// How many runs a lane may have under way at once.
    pub concurrency: usize,
    /// Whether each model has a lane of its own. Otherwise all share one, as they share a device.
    pub lane_per_model: bool,
    pub hooks: Hooks,
}

pub struct Host {
    id: Name,
    settings: Settings,
    links: Arc<Links>,
    this: Weak<Self>,
    pub threads: Arc<Threads>,
    /// Nothing of a workload's is dropped under this lock, since that may run code of its own.
    state: Mutex<State>,
    /// Runs wait on this to send their next part.
    producers: Condvar,
    /// A program waits on this for its batch to fill.
    arrivals: Condvar,
}

impl Host {
    /// It joins `links` under its id.
    pub fn new(id: Name, links: Arc<Links>, settings: Settings) -> Arc<Self> {
        let host = Arc::new_cyclic(|this| Self {
            id: id.clone(),
            threads: Threads::new(settings.hooks),
            settings,
            links: links.clone(),
            this: this.clone(),
            state: Mutex::default(),
            producers: Condvar::new(),
            arrivals: Condvar::new(),
        });
        links.insert(id, host.clone());
        host
    }

    pub fn load(&self, spec: PartitionSpec, workload: Box<dyn Workload>) {
        self.add(spec, Body::Workload(workload));
    }

    pub fn load_program(&self, spec: PartitionSpec, program: Box<dyn Program>, schedule: Schedule) {
        let slots = Slots::new(self.this.clone(), schedule.slots);
        let mut state = self.state.lock();
        state.slots.retain(|slots| slots.strong_count() > 0);
        state.slots.push(Arc::downgrade(&slots));
        drop(state);
        self.add(spec, Body::Program(program, schedule, slots));
    }

    fn add(&self, spec: PartitionSpec, body: Body) {
        let lane = if self.settings.lane_per_model { spec.model.clone() } else { Name::default() };
        let key = (spec.plan_id.clone(), spec.index);
        let partition = Partition { spec, body, lane, totals: Mutex::default(), sequences: Mutex::default() };
        let _replaced = self.state.lock().partitions.insert(key, Arc::new(partition));
    }

    pub fn unload(&self, plan_id: &str) {
        let mut state = self.state.lock();
        let removed: Vec<_> = state.partitions.extract_if(|(own, _), _| **own == *plan_id).collect();
        let in_use: FxHashSet<_> =
            state.partitions.values().map(|partition| partition.lane.clone()).collect();
        state.lanes.retain(|name, lane| in_use.contains(name) || !lane.is_unused());
        drop(state);
        drop(removed);
    }

    /// Runs that are under way still end.
    pub fn close(&self) {
        let mut state = self.state.lock();
        let removed = (std::mem::take(&mut state.partitions), state.listener.take());
        drop(state);
        drop(removed);
        self.threads.close();
    }

    pub fn totals(&self, plan_id: &str, index: u32) -> Totals {
        let partition = self.state.lock().partitions.get(&(plan_id.into(), index)).cloned();
        partition.map_or_else(Totals::default, |partition| *partition.totals.lock())
    }

    /// The runs that wait for inputs, or for their turn.
    pub fn queued(&self) -> usize {
        let state = self.state.lock();
        state.joining.len() + state.queued_runs
    }

    pub fn live_sequences(&self) -> usize {
        let keys =
            |partition: &Arc<Partition>| partition.sequences.lock().keys().cloned().collect::<Vec<_>>();
        self.partitions().iter().flat_map(keys).collect::<FxHashSet<_>>().len()
    }

    pub fn set_listener(&self, listener: Option<Listener>) {
        let _replaced = std::mem::replace(&mut self.state.lock().listener, listener);
    }

    fn partitions(&self) -> Vec<Arc<Partition>> {
        self.state.lock().partitions.values().cloned().collect()
    }

    fn wants(&self, state: &State, request: &RequestId) -> bool {
        !state.cancelled.contains(request) && self.links.contains(&request.driver)
    }

    fn accept(&self, mut execute: Execute) {
        if let Some(trace) = &mut execute.payload.trace {
            trace.arrive(
                &self.id,
                Some(execute.partition),
                execute.request.id.number,
                &execute.payload.values,
            );
        }
        if let Some(execute) = self.with_slot(execute) {
            self.enqueue(execute);
        }
    }

    fn enqueue(&self, mut execute: Execute) {
        let (request, index) = (execute.request.clone(), execute.partition);
        let mut state = self.state.lock();
        if !self.wants(&state, &request.id) {
            return drop(state);
        }
        let Some(partition) = state.partitions.get(&(request.plan_id.clone(), index)).cloned() else {
            drop(state);
            let text = format!("Partition {index} of {} is not loaded.", quoted(&request.model));
            return self.fail(execute, Error::unavailable(text));
        };
        if execute.payload.values.len() < partition.spec.inputs {
            let key = (request.id.clone(), index);
            if let Some(earlier) = state.joining.remove(&key) {
                join(&mut execute, earlier);
            }
            if execute.payload.values.len() < partition.spec.inputs {
                state.joining.insert(key, execute);
                return;
            }
        }
        let size = total_size(&execute.payload.values);
        if state.queued_runs >= MAX_QUEUED_RUNS
            || (state.queued_runs > 0 && state.queued_bytes + size > MAX_QUEUED_BYTES)
        {
            drop(state);
            let text = format!("The queue of a worker for {} is full.", self.settings.name);
            return self.fail(execute, Error::limit(text));
        }
        state.queued_runs += 1;
        state.queued_bytes += size;
        let (name, now) = (partition.lane.clone(), Instant::now());
        let lane = state.lanes.entry(name.clone()).or_insert_with(|| Lane::new(self.settings.concurrency));
        let place =
            lane.push(Queued { partition, execute, ready: now, size }, request.priority, request.nested);
        let (is_blocked, next) = (lane.is_blocked(now), lane.start(now));
        if lane.holds(place) {
            state.places.insert((request.id.clone(), index), (name, place));
        }
        next.iter().for_each(|queued| state.dequeued(queued));
        let may_move = next.is_none() && request.replaceable.contains(&self.id);
        let starts_reviews = may_move && !std::mem::replace(&mut state.is_reviewing, true);
        drop(state);

        self.arrivals.notify_all();
        self.launch(next, now);
        if may_move && is_blocked {
            self.hand_back();
        }
        if let Some(this) = self.this.upgrade().filter(|_| starts_reviews) {
            tasks::detach(this.review());
        }
    }

    /// On its program's or its caller's thread if that is free.
    fn launch(&self, next: Option<Queued>, turn: Instant) {
        let (Some(queued), Some(this)) = (next, self.this.upgrade()) else { return };
        let caller = match &queued.partition.body {
            Body::Program(_, schedule, _) => schedule.thread.clone(),
            Body::Workload(_) => queued.execute.request.caller.clone(),
        };
        let work: Work = Box::new(move || this.run(queued, turn));
        let refused = match caller {
            Some(caller) => caller.offer(work),
            None => Some(work),
        };
        if let Some(work) = refused.and_then(|work| self.threads.push(work)) {
            work(); // the host is closed, or the system has no thread left
        }
    }

    /// For as long as anything waits.
    async fn review(self: Arc<Self>) {
        loop {
            tasks::sleep(REVIEW_PERIOD).await;
            self.hand_back();
            let mut state = self.state.lock();
            if state.queued_runs == 0 {
                state.is_reviewing = false;
                return;
            }
        }
    }

    /// Runs that wait behind long ones go back to their drivers, if another replica can take them.
    fn hand_back(&self) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let blocked = state.lanes.values_mut().filter(|lane| lane.is_blocked(now));
        let may_move = |queued: &Queued| queued.execute.request.replaceable.contains(&self.id);
        let moving: Vec<_> = blocked.flat_map(|lane| lane.remove_where(may_move)).collect();
        moving.iter().for_each(|queued| state.dequeued(queued));
        drop(state);
        for queued in moving {
            self.fail(
                queued.execute,
                Error::unavailable("A worker is busy with a long run.").of_kind(Kind::Busy),
            );
        }
    }

    /// Drops what waits of these requests, and stops their programs' parts and calls.
    fn cancel(&self, requests: impl IntoIterator<Item = RequestId>) {
        let (mut guard, mut joining, mut waiting) = (self.state.lock(), Vec::new(), Vec::new());
        let state = &mut *guard;
        for id in requests {
            joining.extend(remove_request(&mut state.joining, &id));
            let places = remove_request(&mut state.places, &id).into_iter();
            waiting.extend(places.filter_map(|(lane, place)| state.lanes.get_mut(&lane)?.remove(place)));
            state.cancelled.insert(id);
        }
        waiting.iter().for_each(|queued| state.dequeued(queued));
        drop(guard);
        self.producers.notify_all();
        self.end_unwanted_calls();
        self.drop_unwanted_backlog();
    }

    /// Frees the state that the driver's requests below this number have left, or are about to leave.
    fn free_sequences(&self, driver: &Name, below: u64) {
        let is_due = |key: &SequenceKey, kept: &mut Kept| key.0 == *driver && kept.request < below;
        for partition in self.partitions() {
            let _memories: Vec<_> = partition.sequences.lock().extract_if(is_due).collect();
        }
    }

    fn fail(&self, execute: Execute, error: Error) {
        let (id, spans) = (execute.request.id.clone(), execute.payload.trace.map(|trace| trace.spans));
        let failure = Message::Failure { id, error, host: self.id.clone(), spans: spans.unwrap_or_default() };
        self.links.send(&execute.request.id.driver, failure);
    }
}

impl Link for Host {
    fn send(&self, message: Message) {
        match message {
            Message::Execute(execute) => self.accept(execute),
            Message::Cancel(id) => self.cancel([id]),
            Message::Proceed(id, partition) => {
                self.state.lock().parts_under_way.remove(&(id, partition));
                self.producers.notify_all();
            }
            Message::EndSequence { driver, number } => {
                let key = (driver, number);
                self.state.lock().ended.insert(key.clone());
                for partition in self.partitions() {
                    let _memory = partition.sequences.lock().remove(&key);
                }
            }
            Message::Notice { event: Event::Ping, sender, request, .. } => {
                self.answer_ping(&sender);
                if request.number > 0 {
                    // A step may come from another host after the end of its sequence was lost with a link.
                    self.free_sequences(&sender, request.number);
                }
            }
            Message::Result(..) | Message::Part(..) | Message::Failure { .. } => self.receive_answer(message),
            _ => {}
        }
    }

    fn peer_found(&self) {
        self.announce_dependencies();
    }

    fn peer_lost(&self, peer: &Name) {
        let state = self.state.lock();
        let waiting = state.joining.keys().chain(state.places.keys()).map(|(id, _)| id);
        let own: Vec<_> =
            waiting.chain(state.health.requests()).filter(|id| id.driver == *peer).cloned().collect();
        drop(state);
        self.cancel(own);
        self.free_sequences(peer, u64::MAX);
        for (_, link) in self.links.all() {
            let (sender, peer) = (self.id.clone(), peer.clone());
            link.send(Message::Notice {
                event: Event::LinkLost,
                sender,
                request: RequestId::default(),
                peer,
            });
        }
    }
}

impl State {
    fn start(&mut self, lane: &str, now: Instant) -> Option<Queued> {
        let queued = self.lanes.get_mut(lane)?.start(now)?;
        self.dequeued(&queued);
        Some(queued)
    }

    fn dequeued(&mut self, queued: &Queued) {
        self.queued_runs -= 1;
        self.queued_bytes -= queued.size;
        if !self.places.is_empty() {
            self.places.remove(&(queued.execute.request.id.clone(), queued.execute.partition));
        }
    }
}

fn remove_request<T>(runs: &mut BTreeMap<RunKey, T>, id: &RequestId) -> Vec<T> {
    let keys: Vec<_> =
        runs.range((id.clone(), 0)..=(id.clone(), u32::MAX)).map(|(key, _)| key.clone()).collect();
    keys.iter().filter_map(|key| runs.remove(key)).collect()
}

/// The times become those of the longer branch.
fn join(execute: &mut Execute, mut earlier: Execute) {
    let payload = &mut execute.payload;
    payload.values.append(&mut earlier.payload.values);
    payload.times = payload.times.longer(earlier.payload.times);
    if let (Some(trace), Some(other)) = (&mut payload.trace, &mut earlier.payload.trace) {
        trace.spans.append(&mut other.spans);
    }
}

/// A set that forgets its oldest members.
struct Recent<T>(FxHashSet<T>, VecDeque<T>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(FxHashSet::default(), VecDeque::new())
    }
}

impl<T: Clone + Eq + Hash> Recent<T> {
    fn insert(&mut self, member: T) {
        if self.0.insert(member.clone()) {
            self.1.push_back(member);
        }
        if let Some(oldest) = (self.1.len() > REMEMBERED).then(|| self.1.pop_front()).flatten() {
            self.0.remove(&oldest);
        }
    }

    fn contains(&self, member: &T) -> bool {
        !self.0.is_empty() && self.0.contains(member)
    }
}
