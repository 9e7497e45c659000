//! An executor with hosts in its own process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use dinfer_core::error::{Code, Error, Kind};
use dinfer_core::execution::caller::Caller;
use dinfer_core::execution::executor::Options;
use dinfer_core::execution::message::{Event, Execute, Link, Message, Payload, Request, RequestId};
use dinfer_core::execution::plan::Plan;
use dinfer_core::execution::workload::PartitionSpec;
use parking_lot::Mutex;

use crate::rig::{Gate, Rig, job, number, one, plan, replicas, served, spec, until, wait, workload};

/// A model that holds 0 at the gate, and notes what it has run.
fn gated(rig: &Rig, model: &str) -> (Arc<Plan>, Gate, Arc<Mutex<Vec<u64>>>) {
    let (gate, runs) = (Gate::default(), Arc::<Mutex<Vec<u64>>>::default());
    let own = (gate.clone(), runs.clone());
    let plan = rig.deploy(model, move |_, x, _| {
        own.1.lock().push(x);
        if x == 0 {
            own.0.pass();
        }
        Ok(x)
    });
    (plan, gate, runs)
}

#[test]
fn queued_runs_go_by_priority_and_those_that_expire_or_are_cancelled_never_run() {
    let rig = Rig::new(1);
    let (plan, gate, runs) = gated(&rig, "model");
    let _first = rig.start(&plan, 0, served());
    until(|| gate.arrivals() == 1);
    let queue = |x, priority, deadline| {
        let task = rig.start(&plan, x, Options { priority, deadline, ..served() });
        until(|| rig.hosts[0].queued() == x as usize);
        task
    };
    let (last, _others) = (queue(1, 0, None), [queue(2, 2, None), queue(3, 1, None), queue(4, 2, None)]);
    let expired = queue(5, 1, Some(Instant::now()));
    drop(queue(6, 1, None));
    until(|| rig.hosts[0].queued() == 5);
    gate.open();
    wait(last).unwrap().unwrap();
    assert_eq!(wait(expired).unwrap().unwrap_err().code, Code::DeadlineExceeded);
    assert_eq!(*runs.lock(), [0, 3, 2, 4, 1]);
}

#[test]
fn a_long_run_does_not_hold_up_another_model() {
    let rig = Rig::new(1);
    let ((long, gate, _), short) = (gated(&rig, "long"), rig.deploy("short", |_, x, _| Ok(x)));
    let _held = rig.start(&long, 0, served());
    until(|| gate.arrivals() == 1);
    assert_eq!(rig.run(&short, 5, served()).unwrap(), (5, 1));
    gate.open();
}

#[test]
fn requests_behind_a_long_run_are_handed_back_and_that_run_is_left_alone() {
    let rig = Rig::new(2);
    let (plan, gate, runs) = gated(&rig, "model");
    let long = rig.start(&plan, 0, served());
    until(|| gate.arrivals() == 1);
    // With as much load on the other host, the next request queues behind the long run.
    let (other, other_gate, _) = gated(&rig, "other");
    let _load = rig.start(&other, 0, served());
    until(|| other_gate.arrivals() == 1);
    assert_eq!(rig.run(&plan, 1, served()).unwrap(), (1, 2));
    [gate, other_gate].iter().for_each(Gate::open);
    assert_eq!(wait(long).unwrap().unwrap(), (0, 1));
    assert_eq!(*runs.lock(), [0, 1]);
}

#[test]
fn a_slow_run_is_hedged_only_if_it_uses_no_cpu_and_half_its_time_is_spent() {
    let (gate, is_over) = (Gate::default(), Arc::new(AtomicBool::new(false)));
    let start = |spins: bool, seconds: f64| {
        let (rig, gate, is_over) = (Rig::new(2), gate.clone(), is_over.clone());
        let plan = rig.deploy("model", move |place, _, _| {
            if place == 0 {
                while spins && !is_over.load(SeqCst) {
                    std::hint::spin_loop();
                }
                gate.pass();
            }
            Ok(place as u64)
        });
        let deadline = Some(Instant::now() + Duration::from_secs_f64(seconds));
        let task = rig.start(&plan, 0, Options { deadline, ..served() });
        until(|| rig.hosts[0].blockage().is_some());
        (rig, task)
    };
    let cases = [start(true, 4.0), start(false, 600.0), start(false, 4.4)];
    until(|| {
        cases.iter().for_each(|(rig, _)| rig.executor.ping());
        cases[2].1.is_finished()
    });
    is_over.store(true, SeqCst);
    gate.open();
    assert_eq!(cases.map(|(_rig, task)| wait(task).unwrap().unwrap()), [(0, 1), (0, 1), (1, 2)]);
}

#[test]
fn a_host_that_is_stopping_finishes_its_run_and_gets_no_more() {
    let rig = Rig::new(2);
    let ((plan, gate, _), place) =
        (gated(&rig, "model"), rig.deploy("place", |place, _, _| Ok(place as u64)));
    let running = rig.start(&plan, 0, served());
    until(|| gate.arrivals() == 1);
    rig.hosts[0].begin_stopping();
    rig.executor.ping();
    gate.open();
    assert_eq!(wait(running).unwrap().unwrap(), (0, 1));
    assert_eq!(rig.run(&place, 0, served()).unwrap(), (1, 1));
}

/// A host that answers only when the test does.
#[derive(Default)]
struct Silent(Mutex<Vec<RequestId>>);

impl Link for Silent {
    fn send(&self, message: Message) {
        if let Message::Execute(execute) = message {
            self.0.lock().push(execute.request.id.clone());
        }
    }
}

impl Silent {
    fn join(rig: &Rig, plan: &Plan, hosts: &[&str]) -> Arc<Self> {
        let silent = Arc::<Self>::default();
        rig.links.insert("silent".into(), silent.clone());
        rig.executor.route(plan, Some(Ok(replicas(&[hosts]))));
        silent
    }

    fn request(&self) -> RequestId {
        until(|| !self.0.lock().is_empty());
        self.0.lock().remove(0)
    }
}

#[test]
fn requests_leave_a_host_that_answers_no_pings() {
    let rig = Rig::new(1);
    let plan = rig.deploy("model", |_, x, _| Ok(x));
    let silent = Silent::join(&rig, &plan, &["silent", "host0"]);
    let task = rig.start(&plan, 3, served());
    silent.request();
    (0..4).for_each(|_| rig.executor.ping());
    assert!(rig.executor.is_healthy("silent"));
    rig.executor.ping();
    assert_eq!(wait(task).unwrap().unwrap(), (3, 2));
}

#[test]
fn a_request_waits_for_a_lost_host_to_be_replaced() {
    let rig = Rig::new(2);
    let plan = rig.deploy("model", |place, _, _| Ok(place as u64));
    let silent = Silent::join(&rig, &plan, &["silent"]);
    let task = rig.start(&plan, 0, served());
    silent.request();
    rig.links.remove("silent", &(silent as Arc<dyn Link>));
    rig.executor.peer_lost(&"silent".into());
    assert!(!rig.executor.is_ready(&plan).unwrap());
    rig.executor.route(&plan, Some(Ok(replicas(&[&["host1"]]))));
    assert_eq!(wait(task).unwrap().unwrap(), (1, 2));
}

#[test]
fn a_transient_error_is_tried_elsewhere_and_at_most_six_times() {
    let (rig, runs) = (Rig::new(2), Arc::new(AtomicUsize::new(0)));
    let own = runs.clone();
    let plan = rig.deploy("model", move |place, x, _| {
        own.fetch_add(1, SeqCst);
        if place as u64 == x { Ok(x) } else { Err(Error::unavailable("Not now.").of_kind(Kind::Transient)) }
    });
    assert_eq!(rig.run(&plan, 1, served()).unwrap(), (1, 2));
    assert_eq!(rig.run(&plan, 9, served()).unwrap_err().text, "Not now.");
    assert_eq!(runs.load(SeqCst), 2 + 6);
}

#[test]
fn a_panic_fails_one_request() {
    let rig = Rig::new(1);
    let plan = rig.deploy("model", |_, x, _| if x == 3 { panic!("three") } else { Ok(x) });
    let tasks: Vec<_> = (0..8).map(|x| rig.start(&plan, x, served())).collect();
    for (x, task) in tasks.into_iter().enumerate() {
        match wait(task).unwrap() {
            Ok((y, _)) => assert!(y == x as u64 && x != 3),
            Err(error) => assert!(x == 3 && error.code == Code::Internal && error.text.contains("three")),
        }
    }
}

#[test]
fn a_caller_runs_its_partition_on_its_own_thread() {
    let (rig, thread, caller) = (Rig::new(1), std::thread::current().id(), Caller::current());
    let plan = rig.deploy("model", move |_, _, _| Ok((std::thread::current().id() == thread).into()));
    let mut job = job(&plan, 0, Options { caller: Some(caller.clone()), ..served() });
    let outputs = caller.block_on(rig.executor.run(&mut job), || Err("it had to wait"));
    assert_eq!(number(&outputs.unwrap().unwrap(), "y"), 1);
}

#[test]
fn a_cancellation_costs_no_more_with_a_long_queue() {
    let rig = Rig::new(1);
    let (_, gate, _) = gated(&rig, "model");
    rig.hosts[0].load(PartitionSpec { inputs: 2, ..spec("join") }, workload(|inputs, _| Ok(inputs)));
    let send = |model: &str, number| {
        let id = RequestId { driver: "driver".into(), number, attempt: 0 };
        let request = Arc::new(Request { id: id.clone(), plan_id: model.into(), ..Request::default() });
        let payload = Payload { values: one("x", 0), ..Payload::default() };
        rig.hosts[0].send(Message::Execute(Execute { request, partition: 0, payload }));
        id
    };
    let mut numbers = 0..;
    let mut quickest = |waiting| {
        for number in numbers.by_ref().take(waiting) {
            ["model", "join"].into_iter().for_each(|model| _ = send(model, number));
        }
        let cancel = |number| {
            let (id, start) = (send("model", number), Instant::now());
            rig.hosts[0].send(Message::Cancel(id));
            start.elapsed()
        };
        numbers.by_ref().take(100).map(cancel).min().unwrap()
    };
    let (short, long) = (quickest(20), quickest(8000));
    assert_eq!(rig.hosts[0].queued(), 2 * 8020 - 1);
    assert!(long < 10 * short, "{long:?} against {short:?}");
    rig.hosts[0].peer_lost(&"driver".into());
    assert_eq!(rig.hosts[0].queued(), 0);
    gate.open();
}

#[test]
fn notices_that_overtake_each_other_do_not_keep_a_request() {
    let (rig, plan) = (Rig::new(0), plan("model"));
    let (silent, host) = (Silent::join(&rig, &plan, &["silent"]), "silent".into());
    let task = rig.start(&plan, 0, served());
    let id = silent.request();
    rig.executor.send(Message::notice(Event::Ran, &host, id.clone()));
    rig.executor.send(Message::notice(Event::Running, &host, id));
    task.abort();
    wait(task).unwrap_err();
    rig.executor.send(Message::notice(Event::Healthy, &host, RequestId::default()));
    assert_eq!(Arc::strong_count(&plan), 1);
}

#[test]
fn inputs_whose_cancellation_was_lost_are_dropped_at_a_ping_and_no_others() {
    let (rig, plan) = (Rig::new(1), plan("model"));
    rig.hosts[0].load(PartitionSpec { inputs: 2, ..spec("model") }, workload(|inputs, _| Ok(inputs)));
    rig.executor.route(&plan, Some(Ok(replicas(&[&["host0"]]))));
    let id = RequestId { driver: "driver".into(), number: 0, attempt: 7 };
    let request = Arc::new(Request { id, plan_id: "model".into(), ..Request::default() });
    let payload = Payload { values: one("x", 0), ..Payload::default() };
    rig.hosts[0].send(Message::Execute(Execute { request, partition: 0, payload }));
    assert_eq!(rig.hosts[0].queued(), 1);
    rig.executor.ping();
    assert_eq!(rig.hosts[0].queued(), 0);

    let _wanted = rig.start(&plan, 0, served());
    until(|| rig.hosts[0].queued() == 1);
    rig.executor.ping();
    assert_eq!(rig.hosts[0].queued(), 1);
}

#[test]
fn the_error_of_a_request_that_is_over_is_dropped_outside_the_drivers_lock() {
    struct Finalizer(Rig);
    impl Drop for Finalizer {
        fn drop(&mut self) {
            assert!(self.0.executor.is_healthy("host0"));
        }
    }
    let rig = Rig::new(1);
    let executor = rig.executor.clone();
    let error = Error { cause: Some(Arc::new(Finalizer(rig))), ..Error::internal("") };
    let failure =
        Message::Failure { id: RequestId::default(), error, host: "host0".into(), spans: Vec::new() };
    let thread = std::thread::spawn(move || executor.send(failure));
    until(|| thread.is_finished());
    thread.join().unwrap();
}
