//! Answers that come in several parts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use dinfer_core::error::{Code, Error, Kind, Result};
use dinfer_core::execution::caller::Caller;
use dinfer_core::execution::executor::Options;
use dinfer_core::execution::plan::{Destination, Plan, Wiring};
use dinfer_core::execution::workload::PartitionSpec;
use dinfer_core::tasks::Task;
use dinfer_core::tensor::Values;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::rig::{Rig, job, names, number, one, replicas, served, spec, tensor, until, wait, workload};

fn reader() -> (Options, mpsc::Receiver<Values>) {
    let (sender, receiver) = mpsc::channel(1);
    (Options { parts: Some(sender), ..served() }, receiver)
}

fn read_all(mut receiver: mpsc::Receiver<Values>) -> Vec<u64> {
    std::iter::from_fn(|| wait(receiver.recv())).map(|part| number(&part, "y")).collect()
}

/// A run that sends parts until it is refused, to a reader that reads none.
struct Endless {
    rig: Rig,
    task: Task<Result<(u64, u32)>>,
    receiver: mpsc::Receiver<Values>,
    sent: Arc<AtomicUsize>,
    refusal: Arc<Mutex<Option<Code>>>,
}

impl Endless {
    fn start(bytes: usize, deadline: Option<Instant>) -> Self {
        let (rig, sent, refusal) = (Rig::new(1), Arc::<AtomicUsize>::default(), Arc::<Mutex<_>>::default());
        let (own, part) = ((sent.clone(), refusal.clone()), tensor(vec![0; bytes]));
        let plan = rig.deploy("model", move |_, x, run| {
            loop {
                if let Err(error) = (run.send_part)(vec![("y".into(), part.clone())]) {
                    *own.1.lock() = Some(error.code);
                    return Ok(x);
                }
                own.0.fetch_add(1, SeqCst);
            }
        });
        let (options, receiver) = reader();
        Self { task: rig.start(&plan, 0, Options { deadline, ..options }), rig, receiver, sent, refusal }
    }

    fn await_sent(&self, parts: usize) {
        until(|| self.sent.load(SeqCst) >= parts);
    }
}

#[test]
fn a_run_gets_only_so_far_ahead_of_its_reader_and_is_told_of_a_cancellation() {
    // Beside the driver's, one part is in the channel and one waits to enter it.
    for (bytes, ahead) in [(0, 1024 + 2), (1 << 18, 4 + 2), (1 << 24, 1 + 2)] {
        let mut endless = Endless::start(bytes, None);
        endless.await_sent(ahead);
        (0..50).for_each(|_| drop(wait(endless.receiver.recv())));
        endless.await_sent(ahead + 50);
        endless.task.abort();
        until(|| *endless.refusal.lock() == Some(Code::Cancelled));
        assert_eq!(endless.sent.load(SeqCst), ahead + 50);
    }
}

#[test]
fn a_run_is_told_when_its_reader_goes_or_its_link_breaks() {
    for loses_link in [false, true] {
        let mut endless = Endless::start(1 << 20, None);
        endless.await_sent(3);
        if loses_link {
            endless.rig.relink(0, || {});
        } else {
            endless.receiver.close();
        }
        until(|| *endless.refusal.lock() == Some(Code::Cancelled));
        while wait(endless.receiver.recv()).is_some() {}
        let expected = if loses_link { Code::Unavailable } else { Code::Cancelled };
        assert_eq!(wait(endless.task).unwrap().unwrap_err().code, expected);
        assert_eq!(endless.sent.load(SeqCst), 3);
    }
}

#[test]
fn an_answer_that_its_deadline_cuts_short_fails_whatever_the_workload_returns() {
    let mut endless = Endless::start(1 << 20, Some(Instant::now() + Duration::from_secs(1)));
    until(|| *endless.refusal.lock() == Some(Code::DeadlineExceeded));
    while wait(endless.receiver.recv()).is_some() {}
    assert_eq!(wait(endless.task).unwrap().unwrap_err().code, Code::DeadlineExceeded);
}

#[test]
fn an_answer_in_parts_needs_a_stream_and_is_never_begun_again() {
    let rig = Rig::new(2);
    let plan = rig.deploy("model", |_, x, run| {
        (0..3).try_for_each(|part| (run.send_part)(one("y", part)))?;
        if x == 0 { Err(Error::unavailable("Not now.").of_kind(Kind::Transient)) } else { Ok(x) }
    });
    for (x, expected) in [(7, Some((7, 1))), (0, None)] {
        let (options, receiver) = reader();
        let task = rig.start(&plan, x, options);
        assert_eq!(read_all(receiver), [0, 1, 2]);
        assert_eq!(wait(task).unwrap().ok(), expected);
    }
    assert!(rig.run(&plan, 7, served()).unwrap_err().text.contains("ask on a stream"));
}

#[test]
fn a_caller_that_lends_its_thread_is_not_stopped_by_its_own_parts() {
    let rig = Rig::new(1);
    let plan = rig
        .deploy("model", |_, x, run| (0..x).try_for_each(|part| (run.send_part)(one("y", part))).map(|()| x));
    let (options, receiver) = reader();
    let thread = std::thread::spawn(move || {
        [options, served()].map(|options| {
            let caller = Caller::current();
            let mut job = job(&plan, 3000, Options { caller: Some(caller.clone()), ..options });
            let park = || {
                std::thread::park();
                Ok::<_, Error>(())
            };
            caller.block_on(rig.executor.run(&mut job), park).unwrap().is_ok()
        })
    });
    assert_eq!(read_all(receiver), Vec::from_iter(0..3000));
    until(|| thread.is_finished());
    assert_eq!(thread.join().unwrap(), [true, false]);
}

#[test]
fn the_parts_of_two_branches_all_come_and_each_keeps_its_order() {
    const PARTS: u64 = 2000;
    let rig = Rig::new(2);
    let feed = |stage| Destination { stage, partition: stage as u32, tensors: names(&["x"]) };
    let wiring =
        Wiring { plan_id: "model".into(), feeds: vec![feed(0), feed(1)], reports: 2, ..Wiring::default() };
    let plan = Arc::new(Plan::new(wiring));
    for (branch, host) in (0..).zip(&rig.hosts) {
        let counting = workload(move |_, run| {
            (0..PARTS).try_for_each(|part| (run.send_part)(one("y", 2 * part + u64::from(branch))))?;
            Ok(one("y", 0))
        });
        host.load(PartitionSpec { index: branch, ..spec("model") }, counting);
    }
    rig.executor.route(&plan, Some(Ok(replicas(&[&["host0"], &["host1"]]))));
    let (options, receiver) = reader();
    let task = rig.start(&plan, 0, options);
    let mut parts = read_all(receiver);
    parts.sort_by_key(|part| part % 2);
    assert_eq!(
        parts,
        Vec::from_iter((0..2).flat_map(|branch| (0..PARTS).map(move |part| 2 * part + branch)))
    );
    wait(task).unwrap().unwrap();
}
