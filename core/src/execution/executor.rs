//! Sees each job through to an answer, whatever happens to the hosts meanwhile.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, mpsc};

use super::caller::Caller;
pub use super::driver::Order;
use super::driver::{Attempt, Driver, PATIENCE, Progress};
use super::host::Turn;
use super::message::{Envelope, Link, Links, Message, Request, RequestId, SequenceStep, Times};
use super::plan::{Plan, Replicas};
use super::quarantine::WATCH;
use super::retry::{Budget, Failures, Retry};
use super::span::Span;
use crate::error::{Error, Kind, Result};
use crate::tasks;
use crate::tensor::{Name, Values};

#[derive(Clone, Default)]
pub enum Placement {
    #[default]
    Any,
    /// On the nth replica of each stage, or on the first where there are fewer.
    Nth(usize),
    /// On these, which have a sequence's state.
    Only(Replicas),
}

/// How a job is to be run.
#[derive(Clone, Default)]
pub struct Options {
    pub deadline: Option<Instant>,
    /// 1 is the highest, and 0 ranks last.
    pub priority: u64,
    pub retry: Retry,
    pub placement: Placement,
    pub traced: bool,
    pub layers: bool,
    pub sequence: Option<SequenceStep>,
    pub caller: Option<Arc<Caller>>,
    /// Where the parts go, if the answer comes in several. Once one has gone, the job is not run again.
    pub parts: Option<mpsc::Sender<Values>>,
    /// Whether it may take a turn that a waiting program has lent.
    pub nested: bool,
    pub envelope: Option<Arc<Envelope>>,
    /// How many requests a program waits for, to run them together.
    pub fills: usize,
    /// The outputs that may stay on their hosts.
    pub kept: Vec<Name>,
    /// Whether its inputs came from other hosts, and so must not be held once it has ended.
    pub has_leased_inputs: bool,
}

/// What a job has taken. Of its attempts, the times are the latest's, and the spans are everyone's.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub attempts: u32,
    pub times: Times,
    pub spans: Vec<Span>,
}

pub struct Job {
    pub order: Arc<Order>,
    pub options: Options,
    pub report: Report,
    last_route: Vec<Name>,
    held: Mutex<Option<Box<dyn Send>>>,
    /// It leaves a busy host only once, or it would be chased from host to host.
    has_moved: bool,
    has_given_parts: bool,
    is_nested: bool,
}

impl Job {
    pub fn new(plan: Arc<Plan>, inputs: Values, outputs: Vec<Name>, options: Options) -> Self {
        let order =
            Arc::new(Order { plan, inputs, outputs, number: OnceLock::new(), crashes: Mutex::default() });
        let ((report, last_route, held), is_nested) = (Default::default(), options.nested || Turn::is_held());
        Self { order, options, report, last_route, held, has_moved: false, has_given_parts: false, is_nested }
    }

    /// For what keeps later jobs waiting. A decoupled model may need those to end this one's answer, so it is
    /// dropped as soon as the model has taken the job, or else with the job.
    pub fn hold_until_released(&self, guard: impl Send + 'static) {
        *self.held.lock() = Some(Box::new(guard));
    }

    pub fn release(&self) {
        let _guard = self.held.lock().take();
    }

    /// Until when it would wait for lost workers, from now.
    pub(super) fn patience(&self) -> Instant {
        self.options.deadline.unwrap_or_else(|| Instant::now() + PATIENCE)
    }

    /// All of the failed route at first, and then any part of it: two routes may each have a broken link.
    fn hosts_to_shun(&self) -> Vec<Name> {
        self.last_route.iter().filter(|_| self.report.attempts < 2 || fastrand::bool()).cloned().collect()
    }
}

pub struct Executor {
    driver: Driver,
    this: Weak<Self>,
    routes_changed: Notify,
    budget: Budget,
    watching_until: Mutex<Option<Instant>>,
    /// Whether a coordinator replaces its lost hosts. Only then are they waited for, and their losses blamed.
    is_served: bool,
    pub retries: AtomicU64,
    /// Whoever answers programs' calls. It hears of lost peers too.
    pub calls: OnceLock<Weak<dyn Link>>,
}

impl Executor {
    /// It joins `links` under its id.
    pub fn new(id: Name, links: Arc<Links>, is_served: bool) -> Arc<Self> {
        let executor = Arc::new_cyclic(|this| Self {
            driver: Driver { id: id.clone(), links: links.clone(), state: Mutex::default() },
            this: this.clone(),
            routes_changed: Notify::new(),
            budget: Budget::default(),
            watching_until: Mutex::default(),
            is_served,
            retries: 0.into(),
            calls: OnceLock::new(),
        });
        links.insert(id, executor.clone());
        executor
    }

    /// With None the plan is unloaded, and with an error it takes no requests for that reason.
    pub fn route(&self, plan: &Plan, routes: Option<Result<Replicas>>) {
        plan.set_routes(routes);
        self.routes_changed.notify_waiters();
    }

    pub fn locate(&self, machines: FxHashMap<Name, Name>, has_rivals: bool) {
        let mut state = self.driver.state.lock();
        state.first_since_loss.retain(|host, _| machines.contains_key(host));
        state.router.locate(machines, has_rivals);
    }

    /// Whether every stage has a host. Fails if the plan takes no requests anyway.
    pub fn is_ready(&self, plan: &Plan) -> Result<bool> {
        let replicas = plan.replicas()?;
        plan.quarantine.lock().check_model(&plan.wiring.model, Instant::now())?;
        Ok(replicas.iter().all(|hosts| hosts.iter().any(|host| self.driver.links.contains(host))))
    }

    pub fn id(&self) -> &Name {
        &self.driver.id
    }

    pub fn links(&self) -> &Links {
        &self.driver.links
    }

    pub fn is_healthy(&self, host: &str) -> bool {
        self.driver.links.contains(host) && self.driver.state.lock().router.is_healthy(host)
    }

    pub fn hosts_in_use(&self, plan: &Arc<Plan>) -> Vec<Name> {
        self.driver.hosts_in_use(plan)
    }

    pub fn ping(&self) {
        self.driver.ping();
    }

    /// Fails if the job's model or its inputs are quarantined.
    pub fn check(&self, Order { plan, inputs, .. }: &Order) -> Result<()> {
        plan.quarantine.lock().check(&plan.wiring.model, inputs, Instant::now())
    }

    pub(super) fn end_sequence(&self, number: u64, host: &str) {
        self.driver.links.send(host, Message::EndSequence { driver: self.driver.id.clone(), number });
    }

    /// Dropping the future stops whatever of the job is still queued.
    pub async fn run(&self, job: &mut Job) -> Result<Values> {
        let mut failures = Failures::new(job.options.retry);
        let mut give_up = None;
        let mut hosts_before = 0;
        if job.options.retry == Retry::Trial {
            self.await_routes(&job.order, job.patience()).await?;
            hosts_before = self.linked_hosts(&job.order.plan);
        }
        loop {
            let error = match self.attempt(job).await {
                Ok(outputs) => return Ok(outputs),
                Err(error) => error,
            };
            let give_up = *give_up.get_or_insert(job.patience());
            let may_retry = !job.has_given_parts && Instant::now() < give_up;
            let Some(pause) = failures.pause_after(&error, &self.budget).filter(|_| may_retry) else {
                return Err(error);
            };
            job.has_moved |= error.kind == Kind::Busy;
            tasks::sleep(pause).await;
            self.await_successors(&job.order.plan, hosts_before).await;
            self.await_routes(&job.order, give_up).await?;
            let stagger = job.order.crashes.lock().stagger();
            tasks::sleep(stagger).await;
            self.retries.fetch_add((job.options.retry != Retry::Trial).into(), Relaxed);
        }
    }

    /// Waits until every stage has a host, or until there is no use in waiting.
    pub(super) async fn await_routes(&self, order: &Order, give_up: Instant) -> Result<()> {
        loop {
            let changed = pin!(self.routes_changed.notified());
            self.check(order)?;
            if self.is_ready(&order.plan)? || !self.is_served {
                return Ok(());
            }
            tokio::select! {
                () = changed => {}
                () = tasks::sleep_until(Some(give_up)) => return Ok(()),
            }
        }
    }

    /// A trial may be what has killed its host, and the other replicas are serving an earlier version.
    async fn await_successors(&self, plan: &Plan, hosts: usize) {
        let give_up = Instant::now() + PATIENCE;
        loop {
            let changed = pin!(self.routes_changed.notified());
            if hosts == 0 || !self.is_served || plan.replicas().is_err() || self.linked_hosts(plan) >= hosts {
                return;
            }
            tokio::select! {
                () = changed => {}
                () = tasks::sleep_until(Some(give_up)) => return,
            }
        }
    }

    fn linked_hosts(&self, plan: &Plan) -> usize {
        let linked =
            |all: Replicas| all.iter().flatten().filter(|host| self.driver.links.contains(host)).count();
        plan.replicas().map_or(0, linked)
    }

    /// A stalled attempt is not given up, since it may only be slow. A second runs beside it.
    async fn attempt(&self, job: &mut Job) -> Result<Values> {
        let mut attempts = vec![self.start(job)?];
        loop {
            let (index, progress) = poll_fn(|context| {
                let polled = attempts.iter().map(|attempt| attempt.poll(context)).enumerate();
                let mut ready = polled.filter_map(|(index, poll)| match poll {
                    Poll::Ready(progress) => Some((index, progress)),
                    Poll::Pending => None,
                });
                ready.next().map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            match progress {
                Progress::Part(values) => {
                    job.has_given_parts = true;
                    let reader = job.options.parts.as_ref().expect("only a job with a reader is given parts");
                    let gone = |_| Error::cancelled("The reader of the answer has gone.");
                    reader.send(values).await.map_err(gone)?;
                }
                Progress::Stalled if !job.has_moved => {
                    job.has_moved = true;
                    attempts.extend(self.start(job));
                    self.retries.fetch_add(1, Relaxed);
                }
                Progress::Stalled => {}
                Progress::Released => job.release(),
                Progress::Ended(mut outcome) => {
                    attempts.swap_remove(index);
                    job.report.times = outcome.times;
                    job.report.spans.append(&mut outcome.spans);
                    if outcome.result.is_ok() && self.is_served {
                        self.budget.succeeded();
                        let (Order { plan, inputs, outputs, .. }, options) = (&*job.order, &job.options);
                        // A program may do more than compute, so it is never run unasked.
                        let may_repeat = !(plan.wiring.is_program || options.has_leased_inputs);
                        plan.quarantine.lock().succeeded(inputs, may_repeat.then_some(outputs));
                    }
                    if outcome.result.is_ok() || attempts.is_empty() {
                        return outcome.result;
                    }
                }
            }
        }
    }

    fn start(&self, job: &mut Job) -> Result<Attempt<'_>> {
        let (order, options, wiring) = (&job.order, &job.options, &job.order.plan.wiring);
        let all = order.plan.replicas()?;
        self.check(order)?;
        let (replicas, may_move) = match &options.placement {
            Placement::Any => (all, !job.has_moved),
            Placement::Only(replicas) => (replicas.clone(), false),
            Placement::Nth(place) => {
                (all.iter().map(|hosts| self.nth_linked(hosts, *place)).collect(), false)
            }
        };
        let request = Request {
            id: RequestId { attempt: job.report.attempts, ..RequestId::default() },
            model: wiring.model.clone(),
            plan_id: wiring.plan_id.clone(),
            outputs: order.outputs.clone(),
            deadline: options.deadline,
            priority: options.priority,
            sequence: options.sequence.clone(),
            watched: self.watching_until.lock().is_some_and(|until| Instant::now() < until),
            layers: options.layers,
            nested: job.is_nested,
            envelope: options.envelope.clone(),
            kept: options.kept.clone(),
            caller: options.caller.clone(),
            ..Request::default()
        };
        let attempt = self.driver.start(order, request, replicas, &job.hosts_to_shun(), may_move, options)?;
        job.report.attempts += 1;
        job.last_route.clone_from(&attempt.request.route);
        Ok(attempt)
    }

    fn nth_linked(&self, hosts: &[Name], place: usize) -> Vec<Name> {
        let linked = || hosts.iter().filter(|host| self.driver.links.contains(host));
        linked().nth(place).or(linked().next()).into_iter().cloned().collect()
    }

    fn blame(&self, Order { plan, inputs, crashes, .. }: &Order, is_shared: bool) {
        let crashes = crashes.lock().count();
        let probe =
            plan.quarantine.lock().blame(&plan.wiring.model, inputs, crashes, is_shared, Instant::now());
        if let (Some((inputs, outputs)), Some(this)) = (probe, self.this.upgrade()) {
            let options = Options { retry: Retry::Served, ..Options::default() };
            let mut job = Job::new(plan.clone(), inputs, outputs, options);
            tasks::detach(async move { drop(this.run(&mut job).await) });
        }
    }
}

impl Link for Executor {
    fn send(&self, message: Message) {
        match message {
            Message::Call(..) | Message::Dependency(_) | Message::Cancel(_) | Message::Proceed(..) => {
                if let Some(calls) = self.calls.get().and_then(Weak::upgrade) {
                    calls.send(message);
                }
            }
            _ => self.driver.receive(message),
        }
    }

    fn peer_found(&self) {
        self.routes_changed.notify_waiters();
    }

    fn peer_lost(&self, peer: &Name) {
        if self.is_served {
            *self.watching_until.lock() = Some(Instant::now() + WATCH);
        }
        self.driver.peer_lost(peer, |order, is_shared| self.blame(order, is_shared));
        self.calls.get().and_then(Weak::upgrade).inspect(|calls| calls.peer_lost(peer));
    }
}
