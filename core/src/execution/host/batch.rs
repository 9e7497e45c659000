//! One run of a program, on a batch of the requests that wait for it.
//!
//! The batch is made here and not at the gateway, since each of its requests keeps its own answer.

use std::sync::Arc;
use std::time::Instant;

use super::run::contain_panic;
use super::{Exchange, Host, Queued, State};
use crate::execution::message::{Event, Message};
use crate::execution::program::{Program, Schedule};
use crate::execution::threads;
use crate::tensor::have_like_rows;

impl Host {
    pub(super) fn run_program(
        self: Arc<Self>,
        program: &dyn Program,
        schedule: &Schedule,
        first: Queued,
        turn: Instant,
    ) {
        let partition = first.partition.clone();
        let (members, start) = (self.gather(first, schedule), Instant::now());
        let mut batch = Vec::with_capacity(members.len());
        for queued in members {
            let (request, mut state) = (&queued.execute.request, self.state.lock());
            if !self.wants(&state, &request.id) {
                continue;
            }
            state.open_exchanges += 1;
            state.health.began(&request.id, &partition.lane, start, true);
            drop(state);
            let exchange = Arc::new(Exchange::new(self.clone(), queued, start));
            if let Err(error) = self.begin(&exchange.request, start) {
                exchange.end(Err(error));
            }
            batch.push(exchange);
        }

        let open: Vec<_> = batch.iter().filter(|exchange| !exchange.has_ended()).cloned().collect();
        if let Some(first) = open.first() {
            first.lead_batch(open.iter().map(|exchange| exchange.envelope().rows).sum());
            if let Err(error) = threads::occupied(|| contain_panic(|| program.execute(&open))) {
                open.iter().for_each(|exchange| exchange.end(Err(error.clone().answered())));
            }
        }

        let end = Instant::now();
        partition.totals.lock().compute_ns += (end - start).as_nanos() as u64;
        for exchange in &batch {
            let id = &exchange.request.id;
            let is_watched = self.state.lock().health.ended(id, start, end) || exchange.request.watched;
            // One that is still open may yet crash the worker, so it counts as running until its last answer.
            let event =
                if exchange.has_ended() { is_watched.then_some(Event::Ran) } else { Some(Event::Released) };
            event
                .into_iter()
                .for_each(|event| self.links.send(&id.driver, Message::notice(event, &self.id, id.clone())));
        }
        schedule.thread.as_ref().inspect(|thread| thread.free());
        let mut state = self.state.lock();
        if let Some(lane) = state.lanes.get_mut(&partition.lane) {
            lane.finish(turn, (!open.is_empty()).then(|| end - turn));
        }
        let next = state.start(&partition.lane, end);
        drop(state);
        self.launch(next, end);
    }

    fn gather(&self, first: Queued, schedule: &Schedule) -> Vec<Queued> {
        let (due, mut members) = (first.ready.checked_add(schedule.delay), vec![first]);
        if schedule.most_rows < 2 || !may_join(&members[0]) {
            return members;
        }
        let mut state = self.state.lock();
        while !state.add_to_batch(&mut members, schedule) {
            match due {
                Some(due) if Instant::now() < due => _ = self.arrivals.wait_until(&mut state, due),
                _ => break,
            }
        }
        members
    }
}

impl State {
    /// Gives whether waiting for more would be no use.
    fn add_to_batch(&mut self, members: &mut Vec<Queued>, schedule: &Schedule) -> bool {
        let (first, mut rows) = (&members[0], members.iter().map(rows_in).sum::<usize>());
        let Some(lane) = self.lanes.get_mut(&first.partition.lane) else { return true };
        let is_like = |other: &Queued| {
            Arc::ptr_eq(&first.partition, &other.partition)
                && may_join(other)
                && depth_of(other) == depth_of(first)
                && have_like_rows(
                    &first.execute.payload.values,
                    &other.execute.payload.values,
                    &schedule.ragged,
                )
        };
        let (mut places, mut is_full) = (Vec::new(), false);
        for (place, other) in lane.waiting().filter(|(_, other)| is_like(other)) {
            is_full = rows + rows_in(other) > schedule.most_rows;
            if is_full {
                break;
            }
            rows += rows_in(other);
            places.push(*place);
        }
        let joining: Vec<_> = places.into_iter().filter_map(|place| lane.remove(place)).collect();
        joining.iter().for_each(|queued| self.dequeued(queued));
        members.extend(joining);
        is_full || rows >= schedule.most_rows || schedule.preferred.contains(&rows)
    }
}

/// One that is tried again runs alone, or a request that crashes its worker would take the same others with it.
fn may_join(queued: &Queued) -> bool {
    queued.execute.request.id.attempt == 0
}

/// A batch's calls lie one deeper than its deepest request.
fn depth_of(queued: &Queued) -> (u32, bool) {
    let request = &queued.execute.request;
    (request.envelope.as_ref().map_or(0, |envelope| envelope.depth), request.nested)
}

fn rows_in(queued: &Queued) -> usize {
    queued.execute.request.envelope.as_ref().map_or(1, |envelope| envelope.rows as usize)
}
