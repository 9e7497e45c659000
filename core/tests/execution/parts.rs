//! Answers that come in several parts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use dinfer_core::error::{Code, Error, Kind, Result};
use dinfer_core::execution::executor::Options;
use dinfer_core::execution::message::Link;
use dinfer_core::execution::plan::Plan;
use dinfer_core::execution::program::Schedule;
use dinfer_core::tasks::Task;
use dinfer_core::tensor::Values;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::rig::{Rig, number, one, served, tensor, until, wait};

fn reader() -> (Options, mpsc::Receiver<Values>) {
    let (sender, receiver) = mpsc::channel(1);
    (Options { parts: Some(sender), ..served() }, receiver)
}

fn read_all(mut receiver: mpsc::Receiver<Values>) -> Vec<u64> {
    std::iter::from_fn(|| wait(receiver.recv())).map(|part| number(&part, "y")).collect()
}

/// A program that sends parts until it is cancelled, to a reader that reads none. It answers an `x` of 1 at once.
struct Endless {
    rig: Rig,
    plan: Arc<Plan>,
    task: Task<Result<(u64, u32)>>,
    receiver: mpsc::Receiver<Values>,
    sent: Arc<AtomicUsize>,
    is_told: Arc<AtomicBool>,
}

impl Endless {
    fn start(bytes: usize, deadline: Option<Instant>) -> Self {
        let (rig, sent, is_told) = (Rig::new(1), Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let (own, part) = ((sent.clone(), is_told.clone()), tensor(vec![0; bytes]));
        let plan = rig.deploy_program(Schedule::default(), move |requests| {
            let (request, x) = (&requests[0], number(&requests[0].take_inputs(), "x"));
            while x == 0 && !own.1.load(SeqCst) {
                request.send(vec![("y".into(), part.clone())]);
                own.1.store(request.has_ended() && request.is_cancelled(), SeqCst);
                own.0.fetch_add(usize::from(!request.has_ended()), SeqCst);
            }
            request.end(Ok(one("y", x)));
            Ok(())
        });
        let (options, receiver) = reader();
        Self {
            task: rig.start(&plan, 0, Options { deadline, ..options }),
            rig,
            plan,
            receiver,
            sent,
            is_told,
        }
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
        until(|| endless.is_told.load(SeqCst));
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
        until(|| endless.is_told.load(SeqCst));
        while wait(endless.receiver.recv()).is_some() {}
        let expected = if loses_link { Code::Unavailable } else { Code::Cancelled };
        assert_eq!(wait(endless.task).unwrap().unwrap_err().code, expected);
        assert_eq!(endless.sent.load(SeqCst), 3);
    }
}

#[test]
fn an_answer_that_its_deadline_cuts_short_fails_whatever_the_program_returns() {
    let mut endless = Endless::start(1 << 20, Some(Instant::now() + Duration::from_secs(1)));
    until(|| endless.is_told.load(SeqCst));
    while wait(endless.receiver.recv()).is_some() {}
    assert_eq!(wait(endless.task).unwrap().unwrap_err().code, Code::DeadlineExceeded);
}

#[test]
fn an_answer_in_parts_needs_a_stream_and_is_never_begun_again() {
    let rig = Rig::new(2);
    let plan = rig.deploy_program(Schedule::default(), |requests| {
        let (request, x) = (&requests[0], number(&requests[0].take_inputs(), "x"));
        (0..3).for_each(|part| request.send(one("y", part)));
        request.end(if x == 0 {
            Err(Error::unavailable("Not now.").of_kind(Kind::Transient))
        } else {
            Ok(one("y", x))
        });
        Ok(())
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
fn a_request_that_is_open_after_its_run_is_blamed_for_crashes() {
    let (rig, open) = (Rig::new(1), Arc::<Mutex<Vec<_>>>::default());
    let own = open.clone();
    let plan = rig.deploy_program(Schedule::default(), move |requests| {
        own.lock().push(requests[0].clone());
        Ok(())
    });
    let task = rig.start(&plan, 0, reader().0);
    for crash in 1..=3 {
        until(|| open.lock().len() == crash && rig.hosts[0].blockage().is_none());
        rig.relink(0, || {});
        rig.executor.peer_found();
    }
    assert!(wait(task).unwrap().unwrap_err().text.contains("quarantined"));
}

#[test]
fn a_reader_that_has_stalled_is_dropped_for_a_request_that_waits() {
    let mut endless = Endless::start(1 << 20, None);
    endless.await_sent(3);
    assert_eq!(endless.rig.run(&endless.plan, 1, served()).unwrap(), (1, 1));
    while wait(endless.receiver.recv()).is_some() {}
    assert_eq!(wait(endless.task).unwrap().unwrap_err().code, Code::ResourceExhausted);
}

#[test]
fn the_parts_that_two_threads_send_after_the_run_all_come_and_each_keeps_its_order() {
    const PARTS: u64 = 2000;
    let rig = Rig::new(1);
    let plan = rig.deploy_program(Schedule::default(), |requests| {
        let request = requests[0].clone();
        std::thread::spawn(move || {
            let count = |branch| (0..PARTS).for_each(|part| request.send(one("y", 2 * part + branch)));
            std::thread::scope(|scope| {
                scope.spawn(|| count(0));
                count(1);
            });
            request.end(Ok(one("y", 0)));
        });
        Ok(())
    });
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
