use std::sync::Arc;
use std::time::{Duration, Instant};

use dinfer_core::error::{Code, Result};
use dinfer_core::execution::message::{Event, Link, Message, Request};
use dinfer_core::execution::quarantine::Record;
use dinfer_core::tasks::Task;
use dinfer_core::tensor::Name;
use parking_lot::Mutex;

use crate::rig::{Gate, Rig, number, one, plan, replicas, served, until, wait};

/// A record, with times in seconds.
struct Timed(Record, Instant);

impl Timed {
    fn new() -> Self {
        Self(Record::default(), Instant::now())
    }

    /// Gives the input of the probe.
    fn blame(&mut self, x: u64, crashes: u32, time: f64) -> Option<u64> {
        let probe =
            self.0.blame("model", &one("x", x), crashes, false, self.1 + Duration::from_secs_f64(time));
        probe.map(|(inputs, _)| number(&inputs, "x"))
    }

    fn refusal(&mut self, x: u64, time: f64) -> Option<Code> {
        self.0
            .check("model", &one("x", x), self.1 + Duration::from_secs_f64(time))
            .err()
            .map(|error| error.code)
    }
}

#[test]
fn inputs_are_barred_at_their_third_crash_and_crashes_close_together_are_one() {
    let mut record = Timed::new();
    for time in [0.0, 0.1, 0.2, 1.0] {
        record.blame(1, 1, time);
    }
    assert_eq!(record.refusal(1, 1.0), None);
    record.blame(1, 1, 2.0);
    assert_eq!((record.refusal(1, 61.0), record.refusal(2, 61.0)), (Some(Code::InvalidArgument), None));
    assert_eq!(record.refusal(1, 63.0), None);
}

#[test]
fn a_bar_doubles_up_to_an_hour() {
    let (mut record, mut time) = (Timed::new(), 0.0);
    record.0.succeeded(&one("x", 7), Some(&[]));
    for bar in [60.0, 120.0, 240.0, 480.0, 960.0, 1920.0, 3600.0, 3600.0] {
        assert_eq!(record.blame(1, 2, time), Some(7));
        time += bar + 1.0;
        assert_eq!(
            (record.refusal(1, time - 2.0), record.refusal(1, time)),
            (Some(Code::InvalidArgument), None)
        );
    }
}

#[test]
fn a_model_is_barred_when_its_good_request_crashes_too_or_three_inputs_have_with_none() {
    let (mut proven, mut unproven) = (Timed::new(), Timed::new());
    proven.0.succeeded(&one("x", 7), Some(&[]));
    for x in 0..3 {
        assert_eq!(unproven.refusal(9, 0.0), None);
        assert_eq!((proven.blame(x, 2, 0.0), unproven.blame(x, 2, 0.0)), (Some(7), None));
    }
    assert_eq!(proven.refusal(9, 0.0), None);
    assert_eq!(proven.blame(7, 2, 0.0), None);
    for mut record in [proven, unproven] {
        assert_eq!(
            (record.refusal(9, 59.0), record.refusal(9, 61.0)),
            (Some(Code::FailedPrecondition), None)
        );
    }
}

#[test]
fn inputs_that_succeed_between_their_crashes_are_never_barred() {
    for seed in 0..20 {
        let (mut random, mut record, mut time) = (fastrand::Rng::with_seed(seed), Timed::new(), 0.0);
        let mut strikes = [0; 4];
        record.0.succeeded(&one("x", 0), Some(&[]));
        for _ in 0..200 {
            let x = random.usize(..4);
            time += random.f64() * 5.0;
            if random.u8(..4) == 0 {
                record.blame(99, 2, time);
            } else if strikes[x] < 2 && random.bool() {
                strikes[x] += 1;
                record.blame(x as u64, 1, time);
            } else {
                strikes[x] = 0;
                record.0.succeeded(&one("x", x as u64), Some(&[]));
            }
            assert_eq!(record.refusal(x as u64, time), None, "seed {seed}");
        }
    }
}

#[test]
fn only_the_request_that_was_running_at_two_losses_is_quarantined() {
    let (rig, gate) = (Rig::new(3), Gate::default());
    let own = gate.clone();
    let plan = rig.deploy("model", move |_, x, _| {
        if x == 13 {
            own.pass();
        }
        Ok(x)
    });
    rig.executor.peer_lost(&"another".into()); // the first crash is blamed on nobody
    let poison = rig.start(&plan, 13, served());
    for place in 0..2 {
        until(|| gate.arrivals() == place + 1);
        rig.lose(place);
    }
    assert!(wait(poison).unwrap().unwrap_err().text.contains("This request is quarantined"));
    assert_eq!(rig.run(&plan, 1, served()).unwrap(), (1, 1));
    assert_eq!(gate.arrivals(), 2);
    gate.open();
}

/// A request whose hosts only listen, so that a test can say what they are running.
struct Scripted(Rig, Task<Result<(u64, u32)>>, Arc<Attempts>);

#[derive(Default)]
struct Attempts(Mutex<Vec<Arc<Request>>>);

impl Link for Attempts {
    fn send(&self, message: Message) {
        if let Message::Execute(execute) = message {
            self.0.lock().push(execute.request);
        }
    }
}

impl Scripted {
    fn start() -> Self {
        let (rig, plan, attempts) = (Rig::new(0), plan("model"), Arc::<Attempts>::default());
        ["a", "b", "c", "d"].into_iter().for_each(|host| rig.links.insert(host.into(), attempts.clone()));
        rig.executor.route(&plan, Some(Ok(replicas(&[&["a", "b"], &["c", "d"]]))));
        let task = rig.start(&plan, 13, served());
        Self(rig, task, attempts)
    }

    fn attempt(&self, number: usize) -> Arc<Request> {
        until(|| self.2.0.lock().len() > number || self.1.is_finished());
        self.2.0.lock().get(number).expect("it was quarantined").clone()
    }

    fn running(&self, attempt: usize, host: &Name) {
        self.0.executor.send(Message::notice(Event::Running, host, self.attempt(attempt).id.clone()));
    }
}

#[test]
fn a_request_that_was_running_at_losses_in_two_stages_is_not_blamed() {
    let scripted = Scripted::start();
    for stage in 0..2 {
        let host = &scripted.attempt(stage).route[stage];
        scripted.running(stage, host);
        scripted.0.executor.peer_lost(host);
    }
    scripted.attempt(2);
}

#[test]
fn one_loss_counts_once_though_the_end_of_an_earlier_attempt_was_not_heard() {
    let scripted = Scripted::start();
    let (first, other) = (&scripted.attempt(0).route[0], &scripted.attempt(0).route[1]);
    scripted.0.links.remove("b", &scripted.0.links.get("b").unwrap());
    scripted.running(0, first);
    scripted.0.executor.peer_lost(other);
    scripted.running(1, first);
    scripted.0.executor.peer_lost(first);
    scripted.attempt(2);
}

#[test]
fn a_model_is_not_blamed_for_two_crashes_of_a_worker_that_was_running_another_too() {
    let (rig, gate) = (Rig::new(3), Gate::default());
    let plans = ["first", "second"].map(|model| {
        let own = gate.clone();
        rig.deploy(model, move |_, x, _| {
            own.pass();
            Ok(x)
        })
    });
    let route_to = |place: usize| {
        for plan in &plans {
            rig.executor.route(plan, Some(Ok([vec![rig.ids[place].clone()]].into())));
        }
    };
    rig.executor.peer_lost(&"another".into());
    route_to(0);
    let requests = plans.each_ref().map(|plan| rig.start(plan, 13, served()));
    for place in 0..2 {
        until(|| gate.arrivals() == 2 * (place + 1));
        route_to(place + 1);
        rig.lose(place);
    }
    gate.open();
    for request in requests {
        assert_eq!(wait(request).unwrap().unwrap(), (13, 3));
    }
}
