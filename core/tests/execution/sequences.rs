use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dinfer_core::error::{Code, Error, Result};
use dinfer_core::execution::caller::Caller;
use dinfer_core::execution::executor::Options;
use dinfer_core::execution::message::{
    Event, Execute, Link, Message, Payload, Request, RequestId, SequenceStep,
};
use dinfer_core::execution::plan::Plan;
use dinfer_core::execution::sequences::{Limits, SequenceId, Sequences, Start, Step, Turn};
use dinfer_core::tasks;

use crate::rig::{Gate, Rig, job, number, one, served, until, wait};

const BAD: u64 = u64::MAX;

/// A model whose answer depends on all of its sequence's inputs, and on their order.
struct Folding {
    rig: Rig,
    plan: Arc<Plan>,
    sequences: Arc<Sequences<()>>,
    limits: Limits,
}

fn fold(state: u64, x: u64) -> u64 {
    state.wrapping_mul(10).wrapping_add(x)
}

impl Folding {
    fn new(hosts: usize, most: usize) -> Self {
        let rig = Rig::new(hosts);
        let plan = rig.deploy("model", |_, x, run| {
            let memory = run.memory.as_mut().unwrap().get_or_insert_with(|| Box::new(0u64));
            let state = memory.downcast_mut::<u64>().unwrap();
            *state = fold(*state, x);
            if x == BAD { Err(Error::internal("It is bad.")) } else { Ok(*state) }
        });
        let (sequences, limits) =
            (Sequences::new(rig.executor.clone()), Limits { idle: Duration::MAX, most });
        Self { rig, plan, sequences, limits }
    }

    fn enter(&self, id: u64, start: Start, ends: bool) -> Result<Turn<()>> {
        let step = Step { id: SequenceId::Number(id), start, ends };
        self.sequences.enter(&self.plan, &step, self.limits, vec![(self.plan.clone(), ())])
    }

    /// All of it happens on this thread.
    fn run(&self, turn: Result<Turn<()>>, x: u64) -> Result<u64> {
        let caller = Caller::current();
        let mut job = job(&self.plan, x, Options { caller: Some(caller.clone()), ..served() });
        Ok(number(&caller.block_on(turn?.run(&mut job), || Err("it had to wait")).unwrap()?, "y"))
    }

    fn step(&self, id: u64, start: Start, x: u64) -> Result<u64> {
        self.run(self.enter(id, start, false), x)
    }

    fn live(&self) -> Vec<usize> {
        self.rig.hosts.iter().map(|host| host.live_sequences()).collect()
    }
}

#[test]
fn any_mix_of_steps_gives_the_right_state_or_says_why_not() {
    for seed in 0..20 {
        let (mut random, model) = (fastrand::Rng::with_seed(seed), Folding::new(3, 4));
        // None for a sequence whose state is lost.
        let mut states = HashMap::<u64, Option<u64>>::new();
        for _ in 0..200 {
            let (id, starts, ends) = (random.u64(..6), random.u8(..4) == 0, random.u8(..8) == 0);
            let x = if random.u8(..15) == 0 { BAD } else { random.u64(..10) };
            if starts {
                states.remove(&id);
                if states.len() == 4 {
                    states.retain(|_, state| state.is_some());
                }
                states.extend((states.len() < 4).then_some((id, Some(0))));
            }
            let expected = match states.get(&id) {
                None if starts => Err(Code::ResourceExhausted),
                None => Err(Code::InvalidArgument),
                Some(None) => Err(Code::FailedPrecondition),
                Some(_) if x == BAD => Err(Code::Internal),
                Some(Some(state)) => Ok(fold(*state, x)),
            };
            let turn = model.enter(id, if starts { Start::Yes } else { Start::No }, ends);
            assert_eq!(model.run(turn, x).map_err(|error| error.code), expected, "seed {seed}");
            states.entry(id).and_modify(|state| *state = expected.ok());
            states.retain(|other, _| !(ends && *other == id));
            assert_eq!((model.plan.sequences(), model.live().iter().sum()), (states.len(), states.len()));
        }
        model.sequences.expire(|_| false);
        assert_eq!((model.plan.sequences(), model.live(), model.sequences.hosts()), (0, vec![0; 3], vec![]));
    }
}

#[test]
fn steps_run_in_the_order_in_which_they_entered() {
    let model = Folding::new(2, 1);
    let mut turns: Vec<_> = (1..=9).map(|x| (x, model.enter(1, Start::IfNew, x == 9).unwrap())).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut turns);
    let start = |(x, turn): (u64, Turn<()>)| {
        let mut job = job(&model.plan, x, served());
        tasks::spawn(async move { number(&turn.run(&mut job).await.unwrap(), "y") })
    };
    let tasks: Vec<_> = turns.into_iter().map(start).collect();
    assert_eq!(tasks.into_iter().map(|task| wait(task).unwrap()).max(), Some(123_456_789));
    assert_eq!(model.live(), [0, 0]);
}

#[test]
fn a_step_that_is_given_up_is_not_passed_over() {
    let model = Folding::new(1, 1);
    model.step(1, Start::Yes, 1).unwrap();
    let (abandoned, next) = (model.enter(1, Start::No, false), model.enter(1, Start::No, false));
    drop(abandoned);
    assert!(model.run(next, 3).unwrap_err().text.contains("an earlier step failed, or was given up"));
    assert_eq!(model.step(1, Start::Yes, 4).unwrap(), 4);
}

#[test]
fn a_sequence_never_goes_on_without_its_state() {
    let model = Folding::new(3, 9);
    (0..3).for_each(|id| assert_eq!(model.step(id, Start::Yes, 1).unwrap(), 1));
    model.rig.lose(0);
    model.rig.hosts[1].peer_lost(&"driver".into()); // a link that broke, and was made again
    assert!(model.step(0, Start::No, 2).unwrap_err().text.contains("is lost, since its worker failed"));
    assert!(model.step(1, Start::No, 2).unwrap_err().text.contains("is gone from partition 0"));
    assert_eq!(model.step(2, Start::No, 2).unwrap(), 12);
}

#[test]
fn a_new_sequence_goes_to_a_host_in_trouble_before_one_that_is_lost() {
    let model = Folding::new(2, 9);
    model.rig.lose(0);
    let notice = Message::notice(Event::AvoidMe, &model.rig.ids[1], RequestId::default());
    model.rig.executor.send(notice);
    assert_eq!(model.step(7, Start::Yes, 1).unwrap(), 1);
}

#[test]
fn two_sets_of_sequences_on_one_driver_share_no_state() {
    let mut model = Folding::new(1, 9);
    let mut other = Sequences::new(model.rig.executor.clone());
    assert_eq!(model.step(7, Start::Yes, 1).unwrap(), 1);
    std::mem::swap(&mut model.sequences, &mut other);
    assert_eq!(model.run(model.enter(7, Start::Yes, true), 5).unwrap(), 5);
    std::mem::swap(&mut model.sequences, &mut other);
    assert_eq!(model.step(7, Start::No, 2).unwrap(), 12);
}

#[test]
fn state_does_not_outlive_a_link_that_is_remade_during_its_step() {
    let (mut model, gate) = (Folding::new(1, 1), Gate::default());
    let own = gate.clone();
    model.plan = model.rig.deploy("model", move |_, x, run| {
        own.pass();
        **run.memory.as_mut().unwrap() = Some(Box::new(x));
        Ok(x)
    });
    let (turn, mut job) = (model.enter(1, Start::Yes, true).unwrap(), job(&model.plan, 1, served()));
    let step = tasks::spawn(async move { turn.run(&mut job).await });
    until(|| gate.arrivals() == 1);
    model.rig.relink(0, || drop(wait(step).unwrap().unwrap_err()));
    gate.open();
    until(|| model.rig.hosts[0].blockage().is_none());
    assert_eq!(model.live(), [0]);
}

#[test]
fn the_state_of_a_step_that_comes_after_its_link_is_remade_is_freed_at_a_ping_and_no_other() {
    let model = Folding::new(1, 9);
    model.step(0, Start::Yes, 1).unwrap();
    model.rig.relink(0, || {});
    model.step(1, Start::Yes, 1).unwrap();
    // As the host of an earlier stage would send it.
    let id = RequestId { driver: "driver".into(), number: 0, attempt: 0 };
    let sequence = Some(SequenceStep { number: u64::MAX, continues: false });
    let request = Arc::new(Request { id, plan_id: "model".into(), sequence, ..Request::default() });
    let payload = Payload { values: one("x", 0), ..Payload::default() };
    model.rig.hosts[0].send(Message::Execute(Execute { request, partition: 0, payload }));
    until(|| model.live() == [2] && model.rig.hosts[0].blockage().is_none());
    model.rig.executor.ping();
    assert_eq!(model.live(), [1]);
    assert_eq!(model.step(1, Start::No, 2).unwrap(), 12);
}

#[test]
fn only_a_sequence_with_no_step_waiting_is_idle() {
    let mut model = Folding::new(1, 9);
    model.limits.idle = Duration::ZERO;
    (0..2).for_each(|id| assert_eq!(model.step(id, Start::Yes, 1).unwrap(), 1));
    let waiting = model.enter(1, Start::No, false);
    model.sequences.expire(|_| true);
    assert_eq!(model.step(0, Start::No, 2).unwrap_err().code, Code::InvalidArgument);
    assert_eq!(model.run(waiting, 2).unwrap(), 12);
    assert_eq!(model.live(), [1]);
}

#[test]
fn thousands_of_sequences_are_spread_evenly_and_cost_no_more_each() {
    let model = Folding::new(2, usize::MAX);
    let quickest = || {
        let whole_sequence = |_| {
            let start = Instant::now();
            model.step(u64::MAX, Start::Yes, 1).unwrap();
            model.run(model.enter(u64::MAX, Start::No, true), 2).unwrap();
            start.elapsed()
        };
        (0..200).map(whole_sequence).min().unwrap()
    };
    let alone = quickest();
    (0..5000).for_each(|id| assert_eq!(model.step(id, Start::Yes, id).unwrap(), id));
    assert_eq!(model.live(), [2500, 2500]);
    until(|| quickest() < 2 * alone);
    (0..5000).for_each(|id| assert_eq!(model.step(id, Start::No, 7).unwrap(), fold(id, 7)));
}

#[test]
fn state_is_dropped_outside_the_lock_of_the_sequences() {
    struct Finalizer(Arc<Sequences<()>>);
    impl Drop for Finalizer {
        fn drop(&mut self) {
            self.0.hosts();
        }
    }
    let mut model = Folding::new(1, 1);
    let sequences = model.sequences.clone();
    model.plan = model.rig.deploy("model", move |_, x, run| {
        **run.memory.as_mut().unwrap() = Some(Box::new(Finalizer(sequences.clone())));
        Ok(x)
    });
    let thread = std::thread::spawn(move || model.run(model.enter(1, Start::Yes, true), 1));
    until(|| thread.is_finished());
    assert_eq!(thread.join().unwrap().unwrap(), 1);
}
