use std::time::{Duration, Instant};

use dinfer_core::error::{Error, Kind};
use dinfer_core::execution::retry::{Budget, Failures, Retry};

fn transient() -> Error {
    Error::unavailable("").of_kind(Kind::Transient)
}

#[test]
fn each_policy_keeps_its_limits_over_any_order_of_failures() {
    let errors =
        [transient(), Error::unavailable(""), Error::unavailable("").of_kind(Kind::Busy), Error::input("")];
    let policies =
        [(Retry::Never, 0, 0), (Retry::Transient, 5, 0), (Retry::Trial, 5, 1), (Retry::Served, 5, 99)];
    for seed in 0..400 {
        let (mut random, (policy, transient, lost)) =
            (fastrand::Rng::with_seed(seed), policies[seed as usize % 4]);
        let (mut failures, budget, mut left) =
            (Failures::new(policy), Budget::default(), [transient, lost, 99, 0]);
        let mut longest = Duration::ZERO;
        for _ in 0..40 {
            let kind = if random.u8(..20) == 0 { 3 } else { random.usize(..3) };
            let pause = failures.pause_after(&errors[kind], &budget);
            assert_eq!(pause.is_some(), left[kind] > 0, "seed {seed}");
            let Some(pause) = pause else { break };
            left[kind] -= 1;
            if kind == 2 {
                assert!(pause.is_zero(), "seed {seed}");
            } else {
                assert!(longest <= pause && pause <= Duration::from_millis(500), "seed {seed}");
                longest = pause;
            }
        }
    }
}

#[test]
fn the_budget_is_a_hundred_and_is_refilled_by_successes_and_time() {
    let (start, budget) = (Instant::now(), Budget::default());
    let granted = |error: Error| {
        (0..300).filter_map(|_| Failures::new(Retry::Served).pause_after(&error, &budget)).count()
    };
    (0..50).for_each(|_| budget.succeeded());
    let first = granted(transient());
    (0..7).for_each(|_| budget.succeeded());
    let second = granted(transient());
    let by_time = (start.elapsed().as_secs_f64() * 10.0) as usize;
    assert!(first >= 100 && second >= 7 && first + second <= 107 + by_time, "{first} and {second}");
    assert_eq!(granted(Error::unavailable("")), 300, "a lost worker costs nothing");
}
