//! What a host knows of its own runs, and tells the drivers that ping it. A slow run is not a dead one.

use std::time::{Duration, Instant};

use super::Host;
use crate::execution::message::{Event, Message, RequestId};
use crate::tensor::Name;

/// A run is slow once it has lasted this long, and this many times as long as the slowest of late.
const SLOW: Duration = Duration::from_secs(2);
const SLOW_FACTOR: u32 = 5;
/// A slow run has stalled if its thread has used no CPU for this long.
const STILL: Duration = Duration::from_millis(400);

struct Running {
    request: RequestId,
    lane: Name,
    since: Instant,
    /// Or when it last sent a part, or waited for its reader.
    active: Instant,
    /// A program may wait for anything, and has state that ending its worker would lose.
    is_program: bool,
    thread: i32,
    /// Its thread's CPU time, and when that was first seen to be so.
    progress: Option<(u64, Instant)>,
    is_reported: bool,
}

#[derive(Default)]
pub(super) struct Health {
    running: Vec<Running>,
    slowest: Duration,
    is_stopping: bool,
    latest_beat: Option<Instant>,
}

thread_local! {
    static THREAD: i32 = rustix::thread::gettid().as_raw_nonzero().get();
}

impl Health {
    pub fn began(&mut self, request: &RequestId, lane: &Name, since: Instant, is_program: bool) {
        let (request, lane, thread) = (request.clone(), lane.clone(), THREAD.with(|thread| *thread));
        self.running.push(Running {
            request,
            lane,
            since,
            active: since,
            is_program,
            thread,
            progress: None,
            is_reported: false,
        });
    }

    /// It counts for the request's whole batch.
    pub fn note_activity(&mut self, request: &RequestId) {
        let batch =
            self.running.iter().find(|run| run.request == *request).map(|run| (run.thread, run.since));
        let members = self.running.iter_mut().filter(|run| Some((run.thread, run.since)) == batch);
        members.for_each(|run| run.active = Instant::now());
    }

    /// Whether its driver was told that it was slow.
    pub fn ended(&mut self, request: &RequestId, since: Instant, now: Instant) -> bool {
        self.slowest = (now - since).max(self.slowest.mul_f32(0.99));
        let place = self.running.iter().position(|run| run.since == since && run.request == *request);
        place.is_some_and(|place| self.running.remove(place).is_reported)
    }

    pub fn requests(&self) -> impl Iterator<Item = &RequestId> {
        self.running.iter().map(|run| &run.request)
    }

    fn slow_after(&self) -> Duration {
        SLOW.max(SLOW_FACTOR * self.slowest)
    }
}

/// The longest run under way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blockage {
    pub age: Duration,
    /// How long it has lasted if nobody wants it and somebody waits behind it, and what counts as slow.
    pub abandoned: Option<(Duration, Duration)>,
}

impl Host {
    /// From now on it asks drivers to avoid it.
    pub fn begin_stopping(&self) {
        self.state.lock().health.is_stopping = true;
    }

    /// Once there has been one, a pause in these says that a run is keeping all others from the interpreter.
    pub fn beat(&self) {
        self.state.lock().health.latest_beat = Some(Instant::now());
    }

    pub fn blockage(&self) -> Option<Blockage> {
        let state = self.state.lock();
        let health = &state.health;
        let has_waiters =
            |run: &Running| state.lanes.get(&run.lane).is_some_and(|lane| lane.waiting().len() > 0);
        // A first run may be slow by nature.
        let is_in_the_way = |run: &&Running| {
            !run.is_program
                && !health.slowest.is_zero()
                && !self.wants(&state, &run.request)
                && has_waiters(run)
        };
        let abandoned =
            health.running.iter().find(is_in_the_way).map(|run| (run.since.elapsed(), health.slow_after()));
        Some(Blockage { age: health.running.iter().map(|run| run.active).min()?.elapsed(), abandoned })
    }

    pub(super) fn answer_ping(&self, driver: &Name) {
        let mut state = self.state.lock();
        let (health, now) = (&mut state.health, Instant::now());
        let is_stuck = health.latest_beat.is_some_and(|beat| now - beat > SLOW) && !health.running.is_empty();
        let oldest = health.running.first().map(|run| run.request.clone()).unwrap_or_default();
        let event = if health.is_stopping || is_stuck { Event::AvoidMe } else { Event::Healthy };
        let mut notices = vec![Message::notice(event, &self.id, oldest)];

        let slow_after = health.slow_after();
        for run in health
            .running
            .iter_mut()
            .filter(|run| run.request.driver == *driver && now - run.since > SLOW / 2)
        {
            let used = cpu_ticks(run.thread);
            run.progress =
                run.progress.filter(|(before, _)| Some(*before) == used).or(used.map(|used| (used, now)));
            if now - run.since > slow_after {
                let is_still = run.progress.is_some_and(|(_, since)| now - since > STILL);
                let event = if is_still && !run.is_program { Event::Stalled } else { Event::Slow };
                run.is_reported = true;
                notices.push(Message::notice(event, &self.id, run.request.clone()));
            }
        }
        // If its cancellation was lost with a link, the rest of its inputs will never come.
        let oldest = state.joining.keys().map(|(id, _)| id).find(|id| id.driver == *driver);
        notices.extend(oldest.map(|id| Message::notice(Event::Joining, &self.id, id.clone())));
        drop(state);
        notices.into_iter().for_each(|notice| self.links.send(driver, notice));
    }
}

/// In user and kernel mode together, as proc(5) gives them.
fn cpu_ticks(thread: i32) -> Option<u64> {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().ok()).sum()
}
