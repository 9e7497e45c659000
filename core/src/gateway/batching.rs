//! Joins the requests that wait for a busy model, and splits those that are too large for it.
//!
//! One batch is under way for each worker. So nothing waits while one is idle, unless there is a delay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::statistics::Statistics;
use crate::error::{Error, Result};
use crate::execution::executor::{Executor, Job, Options, Order, Report};
use crate::execution::retry::Retry;
use crate::tasks::{self, Task, in_proportion};
use crate::tensor::{Name, Tensor, Value, Values, find, have_like_rows, rows_of, total_size};
use crate::wording::seconds;

#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// None for a model that is not batched. It then has only a queue, and each request is a batch.
    pub most_rows: Option<usize>,
    /// A request with more rows than that runs whole, since nobody has set them as a limit.
    pub keeps_whole: bool,
    /// How many more requests than one each worker may have, where it makes its batches itself.
    pub extra_per_worker: usize,
    pub delay: Duration,
    /// Sizes that end the delay.
    pub preferred: Vec<usize>,
    /// Groups of inputs' axes. The proof that rows are independent covers a request only if each group agrees.
    pub equal_sizes: Vec<Vec<(Name, usize)>>,
}

struct Waiting {
    number: u64,
    order: Arc<Order>,
    options: Options,
    rows: usize,
    since: Instant,
    /// It is dropped if the batch fails, and the request then runs alone.
    answer: oneshot::Sender<Outcome>,
}

enum Outcome {
    Answered(Values, Report),
    /// It is to run by itself now. It is then run only as often as its own retries allow.
    Turn(Slot),
}

#[derive(Default)]
struct State {
    /// By priority and arrival.
    waiting: Vec<Waiting>,
    arrivals: u64,
    slots: usize,
    under_way: usize,
    rows_under_way: usize,
    timer: Option<Task<()>>,
}

pub struct Batcher {
    pub rules: Rules,
    executor: Arc<Executor>,
    statistics: Arc<Mutex<Statistics>>,
    state: Mutex<State>,
}

/// A batch or a lone request that is under way, with its rows.
struct Slot(Arc<Batcher>, usize);

impl Slot {
    fn take(batcher: &Arc<Batcher>, state: &mut State, rows: usize) -> Self {
        state.under_way += 1;
        state.rows_under_way = state.rows_under_way.saturating_add(rows);
        Self(batcher.clone(), rows)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.under_way -= 1;
        state.rows_under_way = state.rows_under_way.saturating_sub(self.1);
        self.0.launch(state);
    }
}

/// A request's place in the queue, which it gives up if it is dropped.
struct Place<'a>(&'a Batcher, u64);

impl Place<'_> {
    /// False if its batch has started.
    fn leave(&self) -> bool {
        let waiting = &mut self.0.state.lock().waiting;
        waiting.iter().position(|entry| entry.number == self.1).map(|place| waiting.remove(place)).is_some()
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Batcher {
    pub fn new(rules: Rules, executor: Arc<Executor>, statistics: Arc<Mutex<Statistics>>) -> Arc<Self> {
        Arc::new(Self { rules, executor, statistics, state: Mutex::default() })
    }

    pub async fn run(self: &Arc<Self>, job: &mut Job, patience: Option<Duration>) -> Result<Values> {
        let Some(most) = self.rules.most_rows else { return self.run_whole(job, 1, true, patience).await };
        let (inputs, rows) = (&job.order.inputs, rows_of(&job.order.inputs));
        let size_of =
            |(name, axis): &(Name, usize)| find(inputs, name)?.tensor()?.shape().get(*axis).copied();
        let agrees = |group: &Vec<_>| group.iter().all(|axis| size_of(axis) == size_of(&group[0]));
        let is_joinable = rows > 0 && self.rules.equal_sizes.iter().all(agrees);
        match rows > most {
            true if self.rules.keeps_whole => self.run_whole(job, rows, false, patience).await,
            // Empty rows cost nothing to claim, and each part would cost a run.
            true if is_joinable && total_size(inputs) == 0 => self.run_whole(job, 1, false, patience).await,
            true if is_joinable => self.run_in_parts(job, rows, most, patience).await,
            _ => self.run_whole(job, rows.max(1), is_joinable, patience).await,
        }
    }

    async fn run_whole(
        self: &Arc<Self>,
        job: &mut Job,
        rows: usize,
        is_joinable: bool,
        patience: Option<Duration>,
    ) -> Result<Values> {
        // A request that crashes workers would otherwise take batch after batch with it.
        self.executor.check(&job.order)?;
        let (place, mut answer) = match self.enter(job, rows, is_joinable) {
            Ok(waiting) => waiting,
            Err(slot) => return self.run_in_slot(job, rows, slot).await,
        };
        let since = Instant::now();
        // The queue's timeout is on the wait alone, since a run may well take longer.
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            () = tasks::sleep_until(patience.and_then(|patience| Instant::now().checked_add(patience))) => {
                if place.leave() {
                    let limit = seconds(patience.unwrap_or_default());
                    return Err(Error::deadline(format!("The queue's timeout of {limit} s expired.")));
                }
                answer.await
            }
        };
        match answer {
            Ok(Outcome::Answered(outputs, report)) => {
                job.report = report;
                Ok(outputs)
            }
            Ok(Outcome::Turn(slot)) => {
                let waited = since.elapsed().as_nanos() as u64;
                self.run_in_slot(job, rows, slot).await.inspect(|_| job.report.times.queue_ns += waited)
            }
            Err(_) => self.run_alone(job, rows).await,
        }
    }

    /// Gives a slot instead, if the request need not wait.
    fn enter(
        self: &Arc<Self>,
        job: &Job,
        rows: usize,
        is_joinable: bool,
    ) -> std::result::Result<(Place<'_>, oneshot::Receiver<Outcome>), Slot> {
        let state = &mut *self.state.lock();
        state.slots = job.order.plan.workers().max(1) * (1 + self.rules.extra_per_worker);
        if !is_joinable
            || job.options.nested
            || (state.waiting.is_empty() && state.under_way < state.slots && self.rules.delay.is_zero())
        {
            return Err(Slot::take(self, state, rows));
        }
        state.arrivals += 1;
        let (number, (answer, answered)) = (state.arrivals, oneshot::channel());
        let rank = |options: &Options| options.priority.wrapping_sub(1);
        let place = state.waiting.partition_point(|entry| rank(&entry.options) <= rank(&job.options));
        let (order, options) = (job.order.clone(), job.options.clone());
        state.waiting.insert(place, Waiting { number, order, options, rows, since: Instant::now(), answer });
        self.launch(state);
        Ok((Place(self, number), answered))
    }

    async fn run_in_slot(&self, job: &mut Job, rows: usize, slot: Slot) -> Result<Values> {
        job.hold_until_released(slot);
        let outcome = self.run_alone(job, rows).await;
        job.release();
        outcome
    }

    async fn run_alone(&self, job: &mut Job, rows: usize) -> Result<Values> {
        let outputs = self.executor.run(job).await?;
        self.statistics.lock().ran(rows, job.report.times);
        Ok(outputs)
    }

    fn launch(self: &Arc<Self>, state: &mut State) {
        state.timer = None;
        while !state.waiting.is_empty() && state.under_way < state.slots {
            let (places, is_ready) = self.next_batch(state);
            let since = places.iter().map(|place| state.waiting[*place].since).min();
            let due = since.and_then(|since| since.checked_add(self.rules.delay));
            if !is_ready && due.is_none_or(|due| due > Instant::now()) {
                let this = self.clone();
                state.timer = Some(tasks::spawn(async move {
                    tasks::sleep_until(due).await;
                    this.launch(&mut this.state.lock());
                }));
                return;
            }
            let mut members: Vec<_> = places.iter().rev().map(|place| state.waiting.remove(*place)).collect();
            members.reverse();
            let slot = Slot::take(self, state, members.iter().map(|member| member.rows).sum());
            tasks::detach(async move {
                match slot.0.rules.most_rows {
                    Some(_) => slot.0.run_joined(members).await,
                    None => drop(members.remove(0).answer.send(Outcome::Turn(slot))),
                }
            });
        }
    }

    /// While one worker ran a batch of nearly all the rows, the others would run the rest one by one.
    fn even_share(&self, state: &State, most: usize) -> usize {
        if !self.rules.delay.is_zero() || !self.rules.preferred.is_empty() {
            return most;
        }
        let waiting = state.waiting.iter().take(most.saturating_mul(state.slots)).map(|entry| entry.rows);
        let rows = waiting.fold(state.rows_under_way, usize::saturating_add);
        rows.div_ceil(state.slots).max(state.waiting[0].rows).min(most)
    }

    /// The places of the first that waits and of those like it, and whether waiting for more would be no use.
    fn next_batch(&self, state: &State) -> (Vec<usize>, bool) {
        let Some(most) = self.rules.most_rows else { return (vec![0], true) };
        let (waiting, most) = (&state.waiting, self.even_share(state, most));
        let (first, mut places, mut rows) = (&waiting[0].order.inputs, Vec::new(), 0);
        for (place, entry) in
            waiting.iter().enumerate().filter(|(_, entry)| have_like_rows(first, &entry.order.inputs, &[]))
        {
            if rows + entry.rows > most {
                return (places, true);
            }
            places.push(place);
            rows += entry.rows;
        }
        (places, rows == most || self.rules.preferred.contains(&rows))
    }

    /// It is not retried. After any failure each request runs alone, and so meets only its own.
    async fn run_joined(&self, mut members: Vec<Waiting>) {
        let (start, rows): (_, Vec<_>) = (Instant::now(), members.iter().map(|member| member.rows).collect());
        let Some(mut batch) = joined(&members) else { return };
        let all_gone = async {
            for member in &mut members {
                member.answer.closed().await;
            }
        };
        let Some(mut outputs) = (tokio::select! {
            biased;
            outputs = self.executor.run(&mut batch) => outputs.ok(),
            () = all_gone => None,
        }) else {
            return;
        };
        if rows_of(&outputs) != rows.iter().sum::<usize>() {
            return;
        }
        let shares: Vec<_> = rows.iter().map(|rows| take_rows(&mut outputs, *rows)).collect();
        self.statistics.lock().ran(rows.iter().sum(), batch.report.times);
        for (member, mut share) in members.into_iter().zip(shares) {
            share.retain(|(name, _)| member.order.outputs.contains(name));
            let spans = if member.options.traced { batch.report.spans.clone() } else { Vec::new() };
            let mut report = Report { attempts: 1, times: batch.report.times, spans };
            report.times.queue_ns += (start - member.since).as_nanos() as u64;
            let _ = member.answer.send(Outcome::Answered(share, report));
        }
    }

    async fn run_in_parts(
        self: &Arc<Self>,
        job: &mut Job,
        rows: usize,
        most: usize,
        patience: Option<Duration>,
    ) -> Result<Values> {
        let (order, options, workers) =
            (job.order.clone(), job.options.clone(), job.order.plan.workers().max(1));
        let (mut rest, mut left) = (order.inputs.clone(), rows);
        let next_part = move || {
            let count = Some(most.min(left)).filter(|count| *count > 0)?;
            left -= count;
            let inputs = take_rows(&mut rest, count);
            Some((Job::new(order.plan.clone(), inputs, order.outputs.clone(), options.clone()), count))
        };
        let run_part = |(mut part, count): (Job, usize)| async move {
            let outputs = self.run_whole(&mut part, count, true, patience).await?;
            let own: Values = outputs.iter().map(|(name, value)| (name.clone(), value.copied())).collect(); // ends their leases
            Ok::<_, Error>(((rows_of(&own) == count).then_some(own), part.report))
        };
        job.report.attempts = 1;
        let parts: Vec<_> =
            stream::iter(std::iter::from_fn(next_part)).map(run_part).buffered(workers).try_collect().await?;
        let side_by_side = workers.min(parts.len()) as u64;
        for (_, report) in &parts {
            job.report.times.queue_ns += report.times.queue_ns / side_by_side;
            job.report.times.compute_ns += report.times.compute_ns / side_by_side;
            job.report.spans.extend_from_slice(&report.spans);
        }
        let answers: Option<Vec<_>> = parts.iter().map(|(outputs, _)| outputs.as_ref()).collect();
        match answers.and_then(|answers| concatenate(&answers)) {
            Some(outputs) => Ok(outputs),
            None => self.run_alone(job, rows).await, // the parts' answers cannot be put together
        }
    }
}

fn joined(members: &[Waiting]) -> Option<Job> {
    let first = &members[0];
    let inputs = match members {
        [_] => first.order.inputs.clone(),
        _ => concatenate(&members.iter().map(|member| &member.order.inputs).collect::<Vec<_>>())?,
    };
    let mut outputs: Vec<_> = members.iter().flat_map(|member| member.order.outputs.clone()).collect();
    outputs.sort();
    outputs.dedup();
    let deadlines: Option<Vec<_>> = members.iter().map(|member| member.options.deadline).collect();
    let deadline = deadlines.and_then(|deadlines| deadlines.into_iter().max());
    let traced = members.iter().any(|member| member.options.traced);
    let has_leased_inputs = members.iter().any(|member| member.options.has_leased_inputs);
    let options =
        Options { deadline, traced, has_leased_inputs, retry: Retry::Never, ..first.options.clone() };
    Some(Job::new(first.order.plan.clone(), inputs, outputs, options))
}

fn concatenate(parts: &[&Values]) -> Option<Values> {
    let join = |(name, _): &(Name, Value)| {
        let tensors: Option<Vec<_>> = parts.iter().map(|part| find(part, name)?.tensor()).collect();
        Some((name.clone(), Value::Tensor(Tensor::concatenate(&tensors?)?)))
    };
    in_proportion(parts.iter().map(|part| total_size(part)).sum::<usize>() / 16, || {
        parts.first()?.iter().map(join).collect()
    })
}

/// Of values that all have at least so many.
fn take_rows(values: &mut Values, rows: usize) -> Values {
    let take = |(name, value): &mut (Name, Value)| match value {
        Value::Tensor(tensor) => Some((name.clone(), Value::Tensor(tensor.take_rows(rows)))),
        _ => None,
    };
    values.iter_mut().filter_map(take).collect()
}
