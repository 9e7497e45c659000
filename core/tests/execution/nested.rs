//! Workloads that call other models.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dinfer_core::error::{Error, Result};
use dinfer_core::execution::caller::Caller;
use dinfer_core::execution::executor::{Executor, Options};
use dinfer_core::execution::plan::Plan;

use crate::rig::{Gate, Rig, job, number, one, plan, served, spec, until, wait, workload};

fn call(executor: &Executor, plan: &Arc<Plan>, x: u64, lends_its_thread: bool) -> Result<u64> {
    let caller = Caller::current();
    let mut job = job(plan, x, Options { caller: lends_its_thread.then(|| caller.clone()), ..served() });
    let park = || {
        std::thread::park();
        Ok::<_, Error>(())
    };
    Ok(number(&caller.block_on(executor.run(&mut job), park)??, "y"))
}

/// The digits of `x` name the models to call in turn, which may be the caller itself or one that has called it.
#[test]
fn calls_in_any_pattern_end_and_never_put_two_runs_to_work_in_one_turn() {
    const MODELS: u64 = 4;
    for seed in 0..12 {
        let (mut random, lane_per_model) = (fastrand::Rng::with_seed(seed), seed % 3 == 0);
        let rig = Rig::with_lanes(1 + seed as usize % 2, lane_per_model);
        let plans: Vec<_> = (0..MODELS).map(|model| plan(&model.to_string())).collect();
        let at_work: Arc<[AtomicUsize; MODELS as usize]> = Arc::default();
        for (model, own) in plans.iter().enumerate() {
            let place = model % rig.hosts.len();
            let lane = if lane_per_model { model } else { place };
            let (executor, plans, at_work) = (rig.executor.clone(), plans.clone(), at_work.clone());
            let work = move || {
                let others = at_work[lane].fetch_add(1, SeqCst);
                std::thread::yield_now();
                at_work[lane].fetch_sub(1, SeqCst);
                assert_eq!(others, 0);
            };
            let relay = workload(move |inputs, _| {
                let x = number(&inputs, "x");
                work();
                let next = &plans[(x % MODELS) as usize];
                let calls =
                    if x == 0 { 0 } else { 1 + call(&executor, next, x / MODELS, x.is_multiple_of(3))? };
                work();
                Ok(one("y", calls))
            });
            rig.hosts[place].load(spec(&model.to_string()), relay);
            rig.executor.route(own, Some(Ok([vec![rig.ids[place].clone()]].into())));
        }
        let start = |x| (x, rig.start(&plans[x as usize % 3], x, served()));
        let tasks: Vec<_> = (0..40).map(|_| random.u64(1..1000)).map(start).collect();
        for (x, task) in tasks {
            assert_eq!(wait(task).unwrap().unwrap().0, u64::from(x.ilog(MODELS)) + 1, "seed {seed}");
        }
    }
}

#[test]
fn a_lent_turn_does_not_go_to_the_next_request() {
    let (rig, other, gate) = (Rig::with_lanes(1, false), Rig::new(1), Gate::default());
    let (own, executor) = (gate.clone(), other.executor.clone());
    let inner = other.deploy("inner", move |_, x, _| {
        own.pass();
        Ok(x)
    });
    let outer = rig.deploy("outer", move |_, x, _| call(&executor, &inner, x, true));
    let first = rig.start(&outer, 1, served());
    until(|| gate.arrivals() == 1);
    let second = rig.start(&outer, 2, served());
    until(|| rig.hosts[0].queued() == 1);
    gate.open();
    assert_eq!([first, second].map(|task| wait(task).unwrap().unwrap().0), [1, 2]);
}
