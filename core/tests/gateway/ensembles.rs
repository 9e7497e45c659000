//! Models whose steps are other models.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use dinfer_core::error::{Code, Error};
use dinfer_core::execution::program::Schedule;
use dinfer_core::gateway::models::Policy;
use dinfer_core::gateway::request::Output;

use crate::pipelines::{Server, ask, first, one, stateful, step, x_of, ys_of};
use crate::support::{assert_refused, block_on, wait_until};

fn with_arithmetic() -> Server {
    let mut server = Server::new();
    server.function("double", |_, x| x.checked_mul(2).ok_or(Error::input("It is too large.")));
    server.program("add", Policy::default(), Schedule::default(), |requests| {
        let inputs = requests[0].take_inputs();
        requests[0].end(Ok(one("y", first(&inputs, "x").unwrap() + first(&inputs, "z").unwrap_or(100))));
        Ok(())
    });
    server
}

#[test]
fn independent_steps_run_at_once_in_nested_ensembles() {
    let (mut server, both) = (with_arithmetic(), Arc::new(Barrier::new(2)));
    for name in ["left", "right"] {
        let both = both.clone();
        server.function(name, move |_, x| {
            both.wait();
            Ok(x + 1)
        });
    }
    server.ensemble("inner", false, &[("double", &["a"], "y"), ("left", &["x"], "a")]);
    server.ensemble(
        "outer",
        false,
        &[("add", &["a", "b"], "y"), ("inner", &["x"], "a"), ("right", &["x"], "b")],
    );
    assert_eq!(server.run(ask("outer", &[4])).unwrap(), [15]);
    let statistics = server.gateway.find("outer", "").unwrap().statistics.lock().clone();
    assert!(statistics.steps.iter().all(|(runs, ns)| *runs == 1 && *ns > 0) && statistics.steps.len() == 3);
    assert_eq!(server.gateway.admission.lock().requests, 0);
}

#[test]
fn only_the_steps_that_are_needed_run_and_an_error_names_its_own() {
    let mut server = with_arithmetic();
    server.ensemble("e", false, &[("add", &["x", "z"], "w"), ("double", &["x"], "y")]);
    let error = server.run(ask("e", &[150])).unwrap_err();
    assert_eq!(
        (error.code, &*error.text),
        (Code::InvalidArgument, "Step 2 ('double') of the ensemble failed: It is too large.")
    );
    let mut request = ask("e", &[150]);
    request.outputs.push(Output { name: "w".into(), ..Output::default() });
    assert_eq!(block_on(server.start(request)).unwrap().unwrap(), [[("w".into(), vec![250])]]);
}

#[test]
fn the_steps_after_a_decoupled_one_run_for_each_of_its_answers() {
    let mut server = with_arithmetic();
    server.counter("count");
    server.ensemble("once", true, &[("count", &["x"], "a"), ("add", &["a", "x"], "y")]);
    server.ensemble("twice", true, &[("once", &["x"], "a"), ("count", &["a"], "b"), ("double", &["b"], "y")]);
    assert_eq!(server.run(ask("once", &[3])).unwrap(), [3, 4, 5]);
    assert_eq!(server.run(ask("twice", &[2])).unwrap(), [0, 2, 0, 2, 4]);
    assert_eq!(server.run(ask("twice", &[0])).unwrap(), [0; 0]);
}

#[test]
fn the_steps_of_a_sequence_keep_their_order_through_an_ensemble() {
    let (mut server, latest) = (Server::new(), AtomicU8::new(0));
    // It answers every other request late, and from another thread.
    server.program("uneven", Policy::default(), Schedule::default(), |requests| {
        let (request, x) = (requests[0].clone(), x_of(&requests[0]));
        std::thread::spawn(move || {
            (0..1000 * u32::from(x % 2)).for_each(|_| std::thread::yield_now());
            request.end(Ok(one("y", x)));
        });
        Ok(())
    });
    server.program("previous", stateful(), Schedule::default(), move |requests| {
        requests[0].end(Ok(one("y", latest.swap(x_of(&requests[0]), SeqCst))));
        Ok(())
    });
    server.ensemble("e", false, &[("uneven", &["x"], "a"), ("previous", &["a"], "y")]);
    let tasks: Vec<_> = (1..=30).map(|x| server.start(step("e", x, 7, x == 1, x == 30))).collect();
    assert_eq!(
        Vec::from_iter(tasks.into_iter().flat_map(|task| ys_of(task).unwrap())),
        Vec::from_iter(0..30)
    );
    wait_until(|| server.hosts[1].live_sequences() == 0);
}

#[test]
fn an_ensemble_is_not_ready_without_a_step_or_within_itself() {
    let mut server = with_arithmetic();
    server.ensemble("lacking", false, &[("double", &["x"], "a"), ("gone", &["a"], "y")]);
    server.ensemble("endless", false, &[("endless", &["x"], "y")]);
    for (name, words) in [("lacking", "2 ('gone')"), ("endless", "at most 8 deep")] {
        assert_refused(server.gateway.is_ready(&server.gateway.find(name, "").unwrap()), words);
        assert_refused(server.run(ask(name, &[1])), words);
    }
}
