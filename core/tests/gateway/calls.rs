//! Programs that call other models.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dinfer_core::error::{Code, Result};
use dinfer_core::execution::host::{Exchange, ModelCall};
use dinfer_core::execution::message::Call;
use dinfer_core::execution::program::Schedule;
use dinfer_core::gateway::models::Policy;
use dinfer_core::gateway::request::Parameter;

use crate::pipelines::{Server, ask, first, one, x_of, ys_of};
use crate::support::{assert_refused, wait_until};

fn start(caller: &Arc<Exchange>, model: &str, x: u8, takes_parts: bool) -> Result<ModelCall> {
    let call = Call { model: model.into(), takes_parts, ..Call::default() };
    ModelCall::start(std::slice::from_ref(caller), call, one("x", x))
}

fn call(caller: &Arc<Exchange>, model: &str, x: u8) -> Result<u8> {
    Ok(first(&start(caller, model, x, false)?.next()?.unwrap(), "y").unwrap())
}

/// The digits of `x` name the models to call in turn. The last of them is an ensemble around the first.
#[test]
fn calls_in_any_pattern_end() {
    for seed in 0..12 {
        let (mut server, mut random) = (Server::new(), fastrand::Rng::with_seed(seed));
        for model in 0..3 {
            server.function(&model.to_string(), |request, x| {
                if x == 0 { Ok(0) } else { Ok(1 + call(request, &(x % 4).to_string(), x / 4)?) }
            });
        }
        server.ensemble("3", false, &[("0", &["x"], "y")]);
        let tasks: Vec<_> = (0..40)
            .map(|_| random.u8(1..))
            .map(|x| (x, server.start(ask(&(x % 3).to_string(), &[x]))))
            .collect();
        for (x, task) in tasks {
            assert_eq!(ys_of(task).unwrap(), [x.ilog(4) as u8 + 1], "seed {seed}");
        }
    }
}

#[test]
fn a_program_is_not_entered_twice_unless_its_calls_lead_back_to_it() {
    let (mut server, inside) = (Server::new(), AtomicUsize::new(0));
    server.function("inner", |_, x| Ok(x));
    server.function("middle", move |request, x| {
        assert_eq!(inside.fetch_add(1, SeqCst), 0);
        call(request, "inner", x).inspect(|_| _ = inside.fetch_sub(1, SeqCst))
    });
    server.function("outer", |request, x| {
        let calls = (0..x).map(|x| start(request, "middle", x, false)).collect::<Result<Vec<_>>>()?;
        calls.iter().try_fold(0, |sum, call| Ok(sum + first(&call.next()?.unwrap(), "y").unwrap()))
    });
    assert_eq!(server.run(ask("outer", &[20])).unwrap(), [190]);
}

#[test]
fn calls_have_a_limit_on_their_depth() {
    let mut server = Server::new();
    server.function("m", |request, x| if x == 0 { Ok(0) } else { call(request, "m", x - 1) });
    server.run(ask("m", &[16])).unwrap();
    assert_refused(server.run(ask("m", &[17])), "nested 16 deep");
}

#[test]
fn clients_requests_do_not_take_on_the_depth_of_calls_in_their_batch() {
    let mut server = Server::new();
    server.program("m", Policy::default(), Schedule { most_rows: 4, ..Schedule::default() }, |requests| {
        for request in requests {
            assert_eq!(request.envelope().depth, requests[0].envelope().depth);
            request.end(if x_of(request) == 0 { Ok(0) } else { call(request, "m", 0) }.map(|y| one("y", y)));
        }
        Ok(())
    });
    let tasks: Vec<_> = (0..100).map(|_| server.start(ask("m", &[1]))).collect();
    tasks.into_iter().for_each(|task| drop(ys_of(task).unwrap()));
}

#[test]
fn a_call_ends_with_its_callers_deadline_or_cancellation() {
    let (mut server, events) = (Server::new(), Arc::<AtomicUsize>::default());
    let own = events.clone();
    server.function("inner", move |request, x| {
        own.fetch_add(1, SeqCst);
        wait_until(|| request.is_cancelled());
        own.fetch_add(1, SeqCst);
        Ok(x)
    });
    server.function("outer", |request, x| call(request, "inner", x));
    let task = server.start(ask("outer", &[0]));
    wait_until(|| events.load(SeqCst) == 1);
    task.abort();
    wait_until(|| events.load(SeqCst) == 2);

    let mut request = ask("outer", &[0]);
    request.parameters.set("timeout", Parameter::Whole(500_000));
    assert_eq!(server.run(request).unwrap_err().code, Code::DeadlineExceeded);
    wait_until(|| events.load(SeqCst).is_multiple_of(2));
}

#[test]
fn a_decoupled_model_is_called_only_for_its_parts() {
    let mut server = Server::new();
    server.counter("counter");
    server.function("sum", |request, x| {
        let call = start(request, "counter", x, x > 0)?;
        std::iter::from_fn(|| call.next().transpose())
            .try_fold(0, |sum, part| Ok(sum + first(&part?, "y").unwrap_or(0)))
    });
    assert_eq!(server.run(ask("sum", &[10])).unwrap(), [45]);
    assert_refused(server.run(ask("sum", &[0])), "ask on a stream");
}
