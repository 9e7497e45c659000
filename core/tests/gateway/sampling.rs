use std::time::Duration;

use dinfer_core::gateway::batching::Rules;
use dinfer_core::gateway::inference::Settings;
use dinfer_core::gateway::sampling::Sampling;
use dinfer_core::tensor::DType;
use futures_util::future::join_all;
use http::HeaderMap;

use crate::support::{Served, block_on, outputs_of, request, settings, tensor};

const AS_PARENT: Sampling = Sampling { without_parent: 0.0, parent_sampled: 1.0, parent_not_sampled: 0.0 };

fn header(trace: u128, flags: u8) -> String {
    format!("00-{trace:032x}-00f067aa0ba902b7-{flags:02x}")
}

#[test]
fn only_a_valid_header_is_a_parent() {
    let valid = header(0xab, 1);
    for picked in
        [valid.clone(), header(u128::MAX, 3), format!(" {valid}\t"), format!("01{}-more", &valid[2..])]
    {
        assert!(AS_PARENT.picks(&picked), "{picked}");
    }
    let damaged = [header(0, 1), valid.to_uppercase(), format!("{valid}-more"), format!("ff{}", &valid[2..])];
    let roots = Sampling { without_parent: 1.0, parent_sampled: 0.0, parent_not_sampled: 0.0 };
    for header in damaged.into_iter().chain((0..valid.len()).map(|length| valid[..length].into())) {
        assert!(roots.picks(&header), "{header}");
    }
    assert!(!AS_PARENT.picks(&header(0xab, 2)) && !roots.picks(&header(0xab, 2)));
}

#[test]
fn a_share_is_picked_by_the_traces_id_or_at_random() {
    let quarter = Sampling { without_parent: 0.25, parent_sampled: 0.25, parent_not_sampled: 0.25 };
    let picked = [(1 << 62) - 1, 1 << 62, 1 << 64].map(|trace| quarter.picks(&header(trace, 0)));
    assert_eq!(picked, [true, false, true]);
    fastrand::seed(0);
    assert!((900..1100).contains(&(0..4000).filter(|_| quarter.picks("")).count()));
}

#[test]
fn only_sampled_requests_have_spans_wherever_they_are_in_a_batch() {
    let threes = Rules { most_rows: Some(3), delay: Duration::from_secs(60), ..Rules::default() };
    for (rules, reports_successes) in [(None, false), (None, true), (Some(threes), true)] {
        let settings = Settings { sampling: Some(AS_PARENT), reports_successes, ..settings() };
        let served = Served::new(&[("x", DType::UInt8)], rules, settings);
        let infer = |flags| {
            let headers =
                HeaderMap::from_iter([("traceparent".parse().unwrap(), header(1, flags).parse().unwrap())]);
            let request = request(&[("x", &tensor(DType::UInt8, &[1], vec![0]))], &[]);
            outputs_of(served.gateway.begin(request, None, &headers))
        };
        assert!(block_on(join_all([0, 1, 0].map(infer))).iter().all(Result::is_ok));
        let (ended, _) = served.gateway.take_ended();
        assert_eq!(ended.len(), if reports_successes { 3 } else { 1 });
        assert_eq!(ended.iter().filter(|each| each.traced).count(), 1);
        assert!(ended.iter().all(|each| each.traced != each.report.spans.is_empty()));
    }
}
