use std::time::{Duration, Instant};

use dinfer_core::execution::lane::Lane;

#[test]
fn runs_start_by_priority_and_arrival_while_there_is_a_turn() {
    for seed in 0..100 {
        let (mut random, turns) = (fastrand::Rng::with_seed(seed), 1 + seed as usize % 3);
        let (mut lane, mut waiting, mut taken) = (Lane::new(turns), Vec::<(u64, u32)>::new(), Vec::new());
        let start = Instant::now();
        for run in 0..200 {
            match random.u8(..7) {
                0..3 => {
                    let priority = random.u64(..4);
                    lane.push(run, priority, false);
                    waiting.push((if priority == 0 { u64::MAX } else { priority }, run));
                    waiting.sort();
                }
                3 | 4 => {
                    let now = start + Duration::from_millis(random.u64(..3)); // some begin at one moment
                    let expected = (taken.len() < turns && !waiting.is_empty()).then(|| waiting.remove(0).1);
                    assert_eq!(lane.start(now), expected, "seed {seed}");
                    taken.extend(expected.map(|_| now));
                }
                5 if !taken.is_empty() => lane.finish(taken.remove(random.usize(..taken.len())), None),
                _ => {
                    let is_cancelled = |other: &u32| other % 5 == run % 5;
                    let removed = waiting.extract_if(.., |(_, run)| is_cancelled(run)).map(|(_, run)| run);
                    assert_eq!(lane.remove_where(is_cancelled), removed.collect::<Vec<_>>(), "seed {seed}");
                }
            }
            assert_eq!(lane.waiting().len(), waiting.len());
            assert_eq!(lane.is_unused(), waiting.is_empty() && taken.is_empty());
        }
    }
}

#[test]
fn only_nested_runs_borrow_a_turn_and_its_lender_has_it_back_first() {
    let (mut lane, now) = (Lane::new(1), Instant::now());
    lane.push("lender", 0, false);
    assert_eq!(lane.start(now), Some("lender"));
    lane.push("next", 1, false);
    lane.lend();
    assert_eq!(lane.start(now), None);
    ["first", "second"].into_iter().for_each(|run| _ = lane.push(run, 0, true));
    assert_eq!((lane.start(now), lane.start(now)), (Some("first"), None));
    let mut reclaimed = lane.reclaim();
    assert!(reclaimed.try_recv().is_err());
    lane.finish(now, None);
    assert_eq!((reclaimed.try_recv(), lane.start(now)), (Ok(()), None));
    lane.finish(now, None);
    assert_eq!(lane.start(now), Some("second"));
}

#[test]
fn a_lane_is_blocked_only_when_every_turn_has_lasted_far_longer_than_is_typical() {
    let (mut lane, start) = (Lane::new(2), Instant::now());
    let at = |milliseconds| start + Duration::from_millis(milliseconds);
    (0..4).for_each(|run| _ = lane.push(run, 0, false));
    lane.start(at(0));
    assert!(!lane.is_blocked(at(9000)));
    lane.start(at(50));
    assert!(!lane.is_blocked(at(150)) && lane.is_blocked(at(151)));

    lane.finish(at(0), Some(Duration::from_millis(80)));
    lane.finish(at(50), Some(Duration::from_secs(60))); // an outlier
    lane.start(at(0));
    lane.start(at(0));
    assert!(!lane.is_blocked(at(800)) && lane.is_blocked(at(1000)));
}
