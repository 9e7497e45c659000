//! The driver starts each attempt at a job, gathers its results, and ends it if its route breaks.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::executor::Options;
use super::message::{Event, Execute, Links, Message, Payload, Producer, Request, RequestId, Times};
use super::parts::Parts;
use super::plan::{Plan, Replicas};
use super::quarantine::Crashes;
use super::router::Router;
use super::span::{Span, Trace, now_ns};
use crate::error::{Error, Kind, Result};
use crate::tensor::{Name, Value, Values, find};
use crate::wording::quoted;

const AVOID_AFTER_ERROR: Duration = Duration::from_secs(1);
const AVOID_WHILE_BUSY: Duration = Duration::from_millis(250);
const PINGS_UNANSWERED: u32 = 4;
/// How long a job with no deadline waits for workers that are lost or have stalled.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// What all the attempts at one job have in common.
pub struct Order {
    pub plan: Arc<Plan>,
    pub inputs: Values,
    pub outputs: Vec<Name>,
    /// Its number at the driver.
    pub(super) number: OnceLock<u64>,
    pub(super) crashes: Mutex<Crashes>,
}

impl Order {
    fn value(&self, name: &Name) -> Option<(Name, Value)> {
        let value = find(&self.inputs, name).or_else(|| find(&self.plan.wiring.constants, name))?;
        Some((name.clone(), value.clone()))
    }
}

pub(super) struct Outcome {
    pub result: Result<Values>,
    pub times: Times,
    pub spans: Vec<Span>,
}

pub(super) enum Progress {
    Part(Values),
    /// Its run has long been making no progress, and another replica could take it.
    Stalled,
    /// Its program will answer it later, and can take other jobs.
    Released,
    Ended(Outcome),
}

struct Entry {
    order: Arc<Order>,
    request: Arc<Request>,
    replicas: Replicas,
    started: Instant,
    /// Only if it is traced.
    start_ns: Option<i64>,
    outputs: Values,
    failure: Option<Error>,
    times: Times,
    spans: Vec<Span>,
    reports_left: usize,
    /// None if its caller takes only a whole answer.
    parts: Option<Parts>,
    is_stalled: bool,
    is_released: bool,
    has_ended: bool,
    waker: Option<Waker>,
}

struct Running {
    order: Arc<Order>,
    stage: usize,
}

type Key = (u64, u32);

#[derive(Default)]
pub(super) struct State {
    pub router: Router,
    entries: FxHashMap<Key, Entry>,
    /// What each host has said that it is running.
    running: FxHashMap<(Name, Key), Running>,
    unanswered: FxHashMap<Name, u32>,
    /// For each host whose link has been lost: the number of the first job since then.
    pub first_since_loss: FxHashMap<Name, u64>,
    next_number: u64,
}

pub(super) struct Driver {
    pub id: Name,
    pub links: Arc<Links>,
    /// No value or error of a workload's is dropped under this lock, since that may run code of its own.
    pub state: Mutex<State>,
}

/// An attempt under way. Dropping it stops what is still queued of it.
pub(super) struct Attempt<'a> {
    driver: &'a Driver,
    pub request: Arc<Request>,
}

impl Driver {
    /// Fills in the request's id and route. With `may_move`, hosts that have a healthy twin may hand it back.
    pub fn start(
        &self,
        order: &Arc<Order>,
        mut request: Request,
        replicas: Replicas,
        shunned: &[Name],
        may_move: bool,
        options: &Options,
    ) -> Result<Attempt<'_>> {
        let (wiring, traced) = (&order.plan.wiring, options.traced);
        let mut feeds = Vec::with_capacity(wiring.feeds.len());
        for feed in &wiring.feeds {
            let lacks = |name: &Name| Error::input(format!("The request lacks the input {}.", quoted(name)));
            let values = feed.tensors.iter().map(|name| order.value(name).ok_or_else(|| lacks(name)));
            feeds.push((
                feed,
                if wiring.is_program { order.inputs.clone() } else { values.collect::<Result<_>>()? },
            ));
        }
        // A program's output may well have the name of an input.
        let uncomputed = order
            .outputs
            .iter()
            .filter(|_| !wiring.is_program)
            .filter_map(|name| order.value(name))
            .collect();

        let mut guard = self.state.lock();
        let state = &mut *guard;
        let (partners, is_reachable) = (order.plan.partners.read(), |host: &str| self.links.contains(host));
        request.route =
            state.router.open_route(&replicas, &partners, is_reachable, shunned, options.fills)?;
        drop(partners);
        if may_move {
            let can_leave = |host: &&Name| self.can_leave(&state.router, &replicas, &request.route, host);
            request.replaceable = request.route.iter().filter(can_leave).cloned().collect();
        }
        request.id.driver = self.id.clone();
        request.id.number = *order.number.get_or_init(|| {
            state.next_number += 1;
            state.next_number - 1
        });
        let request = Arc::new(request);
        let entry = Entry {
            order: order.clone(),
            request: request.clone(),
            replicas,
            started: Instant::now(),
            start_ns: traced.then(now_ns),
            outputs: uncomputed,
            failure: None,
            times: Times::default(),
            spans: Vec::new(),
            reports_left: wiring.reports,
            parts: options.parts.as_ref().map(|_| Parts::default()),
            is_stalled: false,
            is_released: false,
            has_ended: false,
            waker: None,
        };
        state.entries.insert(key(&request.id), entry);
        if wiring.reports == 0 {
            self.end(state, key(&request.id), None);
        }
        drop(guard);

        let attempt = Attempt { driver: self, request: request.clone() };
        for (feed, values) in feeds {
            let trace = traced.then(|| Trace::leaving(&self.id, None, Vec::new()));
            let payload = Payload { values, trace, ..Payload::default() };
            let execute = Execute { request: request.clone(), partition: feed.partition, payload };
            self.links.send(&request.route[feed.stage], Message::Execute(execute)); // or `peer_lost` ends it
        }
        Ok(attempt)
    }

    pub fn receive(&self, mut message: Message) {
        if let Message::Notice { event: Event::Joining, sender, request, .. } = &message {
            if !self.state.lock().entries.contains_key(&key(request)) {
                self.links.send(sender, Message::Cancel(request.clone()));
            }
            return;
        }
        if let Message::Relay(host, execute) = message {
            // If that host has been lost, so has the attempt.
            let is_due = |entry: &Entry| !entry.has_ended && entry.request.route.contains(&host);
            if self.state.lock().entries.get(&key(&execute.request.id)).is_some_and(is_due) {
                self.links.send(&host, Message::Execute(execute));
            }
            return;
        }
        if let Message::Part(id, producer, payload) = message {
            return self.keep_part(id, producer, payload.values);
        }
        let state = &mut *self.state.lock();
        match &mut message {
            Message::Result(id, payload) => self.gather(state, key(id), payload),
            Message::Failure { id, error, host, spans } => {
                match error.kind {
                    Kind::Transient => state.router.avoid(host.clone(), AVOID_AFTER_ERROR),
                    Kind::Busy => state.router.avoid(host.clone(), AVOID_WHILE_BUSY),
                    _ => {}
                }
                if let Some(entry) = state.entries.get_mut(&key(id)) {
                    entry.spans.append(spans);
                }
                state.running.remove(&(host.clone(), key(id))); // RAN may have overtaken RUNNING
                self.end(state, key(id), Some(error));
            }
            Message::Notice { event, sender, request, peer } => {
                self.heed(state, *event, sender.clone(), request, peer)
            }
            _ => {}
        }
    }

    /// To be called twice a second. Pings are counted, not timed, since this process may have been paused.
    pub fn ping(&self) {
        for (peer, link) in self.links.all().into_iter().filter(|(peer, _)| *peer != self.id) {
            let number = {
                let state = &mut *self.state.lock();
                let unanswered = state.unanswered.entry(peer.clone()).or_default();
                *unanswered += 1;
                if *unanswered > PINGS_UNANSWERED {
                    self.route_round(state, &peer, None);
                }
                state.first_since_loss.get(&peer).copied().unwrap_or_default()
            };
            link.send(Message::notice(Event::Ping, &self.id, RequestId { number, ..RequestId::default() }));
        }
    }

    /// `blame` is given each order that the host was running, before any of them is tried again, and whether it was
    /// running another model too.
    pub fn peer_lost(&self, peer: &Name, blame: impl Fn(&Order, bool)) {
        let mut running: Vec<_> = self.state.lock().running.extract_if(|(host, _), _| host == peer).collect();
        // An earlier attempt at the same job has ended, though its RAN is lost or has overtaken its RUNNING.
        running.sort_by_key(|((_, key), _)| Reverse(*key));
        running.dedup_by_key(|((_, (number, _)), _)| *number);
        let is_shared =
            running.iter().any(|(_, run)| !Arc::ptr_eq(&run.order.plan, &running[0].1.order.plan));
        for ((_, (_, attempt)), Running { order, stage }) in running {
            order.crashes.lock().add(stage, attempt, is_shared);
            blame(&order, is_shared);
        }
        let state = &mut *self.state.lock();
        state.router.forget(peer);
        state.unanswered.remove(peer);
        state.first_since_loss.insert(peer.clone(), state.next_number);
        let lost = Error::unavailable("A worker was lost during the request.");
        self.end_where(state, lost, |_, entry| entry.request.route.contains(peer));
    }

    pub fn hosts_in_use(&self, plan: &Arc<Plan>) -> Vec<Name> {
        let state = self.state.lock();
        let own = state.entries.values().filter(|entry| Arc::ptr_eq(&entry.order.plan, plan));
        own.flat_map(|entry| entry.request.route.iter().cloned()).collect()
    }

    fn keep_part(&self, id: RequestId, producer: Producer, values: Values) {
        let mut state = self.state.lock();
        if let Some(entry) = state.entries.get_mut(&key(&id)).filter(|entry| !entry.has_ended)
            && let Some(parts) = &mut entry.parts
        {
            let released = parts.push(producer, values);
            entry.wake();
            drop(state);
            return self.let_proceed(&id, released);
        }
        let unwanted = Error::input("The model gives its answer in several parts; ask on a stream.");
        self.end(&mut state, key(&id), Some(&unwanted));
        drop(state);
        self.links.send(&producer.host, Message::Cancel(id));
    }

    fn let_proceed(&self, id: &RequestId, producers: Vec<Producer>) {
        for Producer { host, partition } in producers {
            self.links.send(&host, Message::Proceed(id.clone(), partition));
        }
    }

    fn gather(&self, state: &mut State, key: Key, payload: &mut Payload) {
        let Some(entry) = state.entries.get_mut(&key).filter(|entry| !entry.has_ended) else { return };
        if let Some(mut trace) = payload.trace.take() {
            trace.arrive(&self.id, None, key.0, &payload.values);
            entry.spans.append(&mut trace.spans);
        }
        entry.outputs.append(&mut payload.values);
        entry.times = entry.times.longer(payload.times);
        entry.reports_left -= 1;
        if entry.reports_left == 0 {
            state.running.retain(|(_, running), _| *running != key); // RAN may have overtaken RUNNING
            self.end(state, key, None);
        }
    }

    fn heed(&self, state: &mut State, event: Event, host: Name, request: &RequestId, peer: &Name) {
        let own = (request.driver == self.id).then(|| key(request));
        if let (Event::Running | Event::Slow | Event::Stalled, Some(key)) = (event, own)
            && let Some(entry) = state.entries.get_mut(&key).filter(|entry| !entry.has_ended)
        {
            let stage = entry.request.route.iter().position(|chosen| *chosen == host).unwrap_or_default();
            state.running.insert((host.clone(), key), Running { order: entry.order.clone(), stage });
            // It may only be waiting for a device, so it has half of its time to itself.
            let time = entry.request.deadline.map_or(PATIENCE, |end| end - entry.started);
            let is_late = entry.started.elapsed() > time / 2;
            if event == Event::Stalled && is_late && entry.request.replaceable.contains(&host) {
                entry.is_stalled = true;
                entry.wake();
            }
        }
        match (event, own) {
            (Event::Ran, Some(key)) => drop(state.running.remove(&(host, key))),
            (Event::Released, Some(key)) => {
                if let Some(entry) = state.entries.get_mut(&key) {
                    entry.is_released = true;
                    entry.wake();
                }
            }
            (Event::AvoidMe, running) => {
                state.unanswered.remove(&host);
                self.route_round(state, &host, running);
            }
            (Event::Healthy, _) => {
                state.unanswered.remove(&host);
                state.router.unwell.remove(&host);
                if request.driver.is_empty() {
                    // It runs nothing, so a RAN has overtaken its RUNNING for any attempt that is over.
                    state.running.retain(|(own, key), _| *own != host || state.entries.contains_key(key));
                }
            }
            (Event::LinkLost, _) => {
                let uses_both =
                    |route: &[Name]| route.contains(&host) && (route.contains(peer) || *peer == self.id);
                let lost = Error::unavailable("Two workers lost their link.");
                self.end_where(state, lost, |_, entry| uses_both(&entry.request.route));
            }
            _ => {}
        }
    }

    /// Moves the host's requests to other replicas, but for the one that it is running. A program may be running
    /// any number, and hands the others back itself.
    fn route_round(&self, state: &mut State, host: &Name, running: Option<Key>) {
        state.router.unwell.insert(host.clone());
        let stalled = Error::unavailable("A worker has stalled.").of_kind(Kind::Busy);
        self.end_where(state, stalled, |router, Entry { order, request, replicas, .. }| {
            Some(key(&request.id)) != running
                && !order.plan.wiring.is_program
                && request.replaceable.contains(host)
                && self.can_leave(router, replicas, &request.route, host)
        });
    }

    /// Whether each stage that the host has on this route has another that is healthy.
    fn can_leave(&self, router: &Router, replicas: &[Vec<Name>], route: &[Name], host: &Name) -> bool {
        let could_take_over =
            |other: &Name| other != host && router.is_healthy(other) && self.links.contains(other);
        route.iter().zip(replicas).all(|(chosen, hosts)| chosen != host || hosts.iter().any(could_take_over))
    }

    fn end_where(&self, state: &mut State, error: Error, is_affected: impl Fn(&Router, &Entry) -> bool) {
        let affected = state.entries.iter().filter(|(_, entry)| is_affected(&state.router, entry));
        for key in affected.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.end(state, key, Some(&error));
        }
    }

    fn end(&self, state: &mut State, key: Key, error: Option<&Error>) {
        let Some(entry) = state.entries.get_mut(&key) else { return };
        if !std::mem::replace(&mut entry.has_ended, true) {
            entry.failure = error.cloned();
            state.router.close_route(&entry.request.route);
            entry.spans.extend(entry.start_ns.map(|start_ns| Span {
                kind: "request".into(),
                name: entry.request.model.to_string(),
                host: self.id.to_string(),
                request: key.0,
                start_ns,
                end_ns: now_ns(),
                ..Span::default()
            }));
        }
        entry.wake();
    }
}

impl Entry {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Attempt<'_> {
    /// It is not to be polled after its end.
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Progress> {
        let mut state = self.driver.state.lock();
        let entry =
            state.entries.get_mut(&key(&self.request.id)).expect("only the attempt removes its entry");
        if std::mem::take(&mut entry.is_released) {
            return Poll::Ready(Progress::Released);
        }
        if let Some((values, released)) = entry.parts.as_mut().and_then(Parts::pop) {
            drop(state);
            self.driver.let_proceed(&self.request.id, released);
            return Poll::Ready(Progress::Part(values));
        }
        if entry.has_ended {
            let result = entry.failure.take().map_or_else(|| Ok(std::mem::take(&mut entry.outputs)), Err);
            let (times, spans) = (entry.times, std::mem::take(&mut entry.spans));
            return Poll::Ready(Progress::Ended(Outcome { result, times, spans }));
        }
        if std::mem::take(&mut entry.is_stalled) {
            return Poll::Ready(Progress::Stalled);
        }
        entry.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let (id, route) = (&self.request.id, &self.request.route);
        let mut state = self.driver.state.lock();
        let Some(entry) = state.entries.remove(&key(id)) else { return };
        if !entry.has_ended {
            state.router.close_route(route);
        }
        drop(state);
        if entry.reports_left > 0 {
            for (_, host) in route.iter().enumerate().filter(|(stage, host)| !route[..*stage].contains(host))
            {
                self.driver.links.send(host, Message::Cancel(id.clone()));
            }
        }
    }
}

fn key(id: &RequestId) -> Key {
    (id.number, id.attempt)
}
