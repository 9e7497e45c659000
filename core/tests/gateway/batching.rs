use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use dinfer_core::error::Result;
use dinfer_core::gateway::batching::Rules;
use dinfer_core::gateway::request::{Parameter, Request};
use dinfer_core::tensor::{DType, Tensor};
use fastrand::Rng;
use futures_util::future::join_all;

use crate::support::{
    POISON, Served, assert_refused, block_on, outputs_of, random_tensor, request, settings, tensor,
    wait_until,
};

type Pending = Pin<Box<dyn Future<Output = Result<Vec<Tensor>>>>>;

fn rules(most_rows: usize) -> Rules {
    Rules { most_rows: Some(most_rows), ..Rules::default() }
}

fn batched(rules: Rules) -> Served {
    Served::new(&[("x", DType::Int64)], Some(rules), settings())
}

fn rows(count: usize) -> Request {
    request(&[("x", &tensor(DType::Int64, &[count], vec![0; 8 * count]))], &[])
}

/// It is running or has its place in the queue when this returns.
fn submit(served: &Served, request: Request) -> Pending {
    let mut pending: Pending = Box::pin(outputs_of(served.begin(request)));
    assert!(pending.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    pending
}

/// All have come before the first has run.
fn together(served: &Served, requests: Vec<Request>) -> Vec<Result<Vec<Tensor>>> {
    let closed = served.echo.gate.write();
    let pending: Vec<_> = requests.into_iter().map(|request| submit(served, request)).collect();
    drop(closed);
    block_on(join_all(pending))
}

#[test]
fn each_request_gets_its_own_rows_and_no_run_is_over_the_maximum() {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let most = random.usize(1..7);
        let served = Served::new(&[("x", DType::Int16), ("s", DType::String)], Some(rules(most)), settings());
        let (mut requests, mut expected, mut total) = (Vec::new(), Vec::new(), 0);
        for _ in 0..20 {
            let (rows, width) = (random.usize(1..10), random.usize(1..3));
            let x = random_tensor(random, DType::Int16, &[rows, width]);
            let s = random_tensor(random, DType::String, &[rows, 2]);
            let outputs = random.choice([&["x"][..], &["s"], &["s", "x"]]).unwrap();
            let mut request = request(&[("x", &x), ("s", &s)], outputs);
            request.parameters.set("priority", Parameter::Whole(random.i128(0..3)));
            requests.push(request);
            expected.push(
                outputs.iter().map(|name| if *name == "x" { &x } else { &s }).cloned().collect::<Vec<_>>(),
            );
            total += rows;
        }
        let answers: Vec<_> = together(&served, requests).into_iter().map(Result::unwrap).collect();
        assert_eq!(answers, expected, "seed {seed}");
        let runs = served.echo.runs.lock();
        assert!(runs.iter().all(|rows| *rows <= most), "seed {seed}: {runs:?}");
        assert_eq!((runs.iter().sum::<usize>(), served.queued()), (total, 0), "seed {seed}");
    }
}

#[test]
fn those_that_wait_are_joined_by_priority_and_arrival() {
    let served = batched(rules(8));
    let mut requests = Vec::from([1, 3, 4, 6, 7].map(rows));
    requests[4].parameters.set("priority", Parameter::Whole(1));
    assert!(together(&served, requests).iter().all(Result::is_ok));
    assert_eq!(*served.echo.runs.lock(), [1, 7, 3 + 4, 6]);
}

#[test]
fn with_no_delay_a_batch_leaves_other_workers_their_share() {
    let served = batched(rules(16));
    let plan = served.gateway.find("m", "").unwrap().plan.clone();
    served.gateway.executor.route(&plan, Some(Ok([vec!["host".into(); 2]].into())));
    assert!(together(&served, Vec::from([1; 8].map(rows))).iter().all(Result::is_ok));
    let mut runs = served.echo.runs.lock().clone();
    runs.sort();
    assert_eq!(runs, [1, 1, 2, 4]);
}

#[test]
fn a_size_that_is_no_limit_joins_requests_and_splits_none() {
    let served = batched(Rules { keeps_whole: true, ..rules(4) });
    assert!(served.infer(rows(9)).is_ok());
    assert!(together(&served, Vec::from([1, 2, 2].map(rows))).iter().all(Result::is_ok));
    assert_eq!(*served.echo.runs.lock(), [9, 1, 2 + 2]);
}

#[test]
fn a_bad_request_fails_alone() {
    let bad = request(&[("x", &tensor(DType::Int64, &[1], POISON))], &[]);
    let answers = together(&batched(rules(8)), vec![rows(1), rows(2), bad, rows(3)]);
    assert_eq!(answers.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false, true]);
}

#[test]
fn a_request_that_the_proof_does_not_cover_runs_whole() {
    let equal_sizes = vec![vec![("x".into(), 1), ("x".into(), 2)]];
    let served = batched(Rules { equal_sizes, ..rules(2) });
    for shape in [[5, 1, 2], [3, 2, 2], [1 << 20, 0, 0]] {
        let x = random_tensor(&mut Rng::with_seed(0), DType::Int64, &shape);
        assert_eq!(served.infer(request(&[("x", &x)], &[])).unwrap(), [x]);
    }
    assert_eq!(*served.echo.runs.lock(), [5, 2, 1, 1 << 20]);
}

#[test]
fn a_delay_ends_with_its_time_or_with_a_preferred_size() {
    let served = batched(Rules { delay: Duration::MAX, preferred: vec![3], ..rules(8) });
    assert!(together(&served, vec![rows(1), rows(2)]).iter().all(Result::is_ok));
    assert_eq!(*served.echo.runs.lock(), [3]);
    batched(Rules { delay: Duration::from_millis(5), ..rules(8) }).infer(rows(1)).unwrap();
}

#[test]
fn a_request_that_is_cancelled_or_times_out_leaves_the_queue() {
    let served = batched(rules(8));
    let closed = served.echo.gate.write();
    let [running, cancelled, kept] = [1, 2, 3].map(|count| submit(&served, rows(count)));
    let mut hasty = rows(4);
    hasty.parameters.set("timeout", Parameter::Whole(1000));
    assert_refused(served.infer(hasty), "The queue's timeout of 0.001 s expired.");
    wait_until(|| !served.echo.runs.lock().is_empty());
    drop((cancelled, running, closed));
    block_on(kept).unwrap();
    assert_eq!((served.echo.runs.lock().clone(), served.queued()), (vec![1, 3], 0));
}

#[test]
fn strings_are_cut_in_time_that_is_in_proportion() {
    let mut rest = tensor(DType::String, &[100_000], vec![0; 400_000]);
    for _ in 0..50_000 {
        assert_eq!(rest.take_rows(2).data().len(), 8);
    }
    assert_eq!(rest, tensor(DType::String, &[0], Vec::new()));
}
