use std::collections::HashMap;
use std::time::Duration;

use dinfer_core::execution::plan::Partners;
use dinfer_core::execution::router::Router;
use dinfer_core::tensor::Name;

use crate::rig::{names, replicas};

/// A host's machine is its first letter.
fn router_over(hosts: &[&str], has_rivals: bool) -> Router {
    let mut router = Router::default();
    router.locate(hosts.iter().map(|host| ((*host).into(), host[..1].into())).collect(), has_rivals);
    router
}

fn open(router: &mut Router, stages: &[&[&str]]) -> String {
    router.open_route(&replicas(stages), &Partners::default(), |_| true, &[], 0).unwrap().join(" ")
}

#[test]
fn routes_keep_to_one_machine() {
    let mut router = router_over(&["a0", "b0", "b1", "a1"], false);
    let routes: Vec<_> = (0..10).map(|_| open(&mut router, &[&["a0", "b0"], &["b1", "a1"]])).collect();
    assert_eq!(routes, ["a0 a1", "b0 b1"].repeat(5));
}

#[test]
fn a_route_leaves_the_machine_for_a_host_that_is_clearly_less_busy_or_healthier() {
    let (hosts, stages): (_, &[&[&str]]) = (["a0", "b1", "a1"], &[&["a0"], &["b1", "a1"]]);
    let mut router = router_over(&hosts, false);
    assert_eq!([(); 3].map(|()| open(&mut router, stages)), ["a0 a1", "a0 a1", "a0 b1"]);
    assert!((40..50).contains(&(0..100).filter(|_| open(&mut router, stages) == "a0 b1").count()));

    let mut router = router_over(&hosts, false);
    router.avoid("a1".into(), Duration::from_secs(60));
    assert_eq!(open(&mut router, stages), "a0 b1");
    router.avoid("a1".into(), Duration::ZERO);
    assert_eq!(open(&mut router, stages), "a0 a1");
}

#[test]
fn only_a_gateway_with_rivals_varies_its_choice_among_idle_hosts() {
    fastrand::seed(0);
    let hosts = ["a0", "a1", "a2", "a3", "a4", "a5", "a6", "a7"];
    let shares = |has_rivals| {
        let chosen: Vec<_> =
            (0..400).map(|_| open(&mut router_over(&hosts, has_rivals), &[&hosts])).collect();
        hosts.map(|host| chosen.iter().filter(|route| *route == host).count())
    };
    assert!(shares(true).iter().all(|share| (25..75).contains(share)));
    assert_eq!(shares(false)[0], 400);
}

#[test]
fn the_choice_is_reachable_and_then_healthy_untried_and_least_busy() {
    let hosts = names(&["a", "b", "c", "d"]);
    for seed in 0..50 {
        let (mut random, mut router) = (fastrand::Rng::with_seed(seed), Router::default());
        let (mut open, mut load) = (Vec::<Vec<Name>>::new(), HashMap::<Name, usize>::new());
        for _ in 0..100 {
            let [lost, unwell, shunned] =
                [(); 3].map(|()| hosts.iter().filter(|_| random.u8(..3) == 0).cloned().collect::<Vec<_>>());
            router.unwell = unwell.iter().cloned().collect();
            let is_reachable = |host: &str| !lost.contains(&host.into());
            let rank =
                |host: &Name| (unwell.contains(host), shunned.contains(host), *load.get(host).unwrap_or(&0));
            let best = hosts.iter().filter(|host| is_reachable(host)).map(rank).min();
            let route = router
                .open_route(std::slice::from_ref(&hosts), &Partners::default(), is_reachable, &shunned, 0)
                .ok();
            assert_eq!(route.as_ref().map(|route| rank(&route[0])), best, "seed {seed}");
            if let Some(route) = route {
                assert!(is_reachable(&route[0]));
                *load.entry(route[0].clone()).or_default() += 1;
                open.push(route);
            }
            if !open.is_empty() && random.bool() {
                let route = open.swap_remove(random.usize(..open.len()));
                router.close_route(&route);
                *load.get_mut(&route[0]).unwrap() -= 1;
            }
        }
    }
}

#[test]
fn hosts_that_wait_for_a_batch_are_filled_one_after_another() {
    let mut router = Router::default();
    let mut next = || {
        router.open_route(&replicas(&[&["a", "b"]]), &Partners::default(), |_| true, &[], 3).unwrap().concat()
    };
    assert_eq!((0..9).map(|_| next()).collect::<String>(), "aaabbbaaa");
}

#[test]
fn a_route_keeps_to_partners_for_as_long_as_any_pair_of_them_is_there() {
    let stages = replicas(&[&["a", "b"], &["x", "y", "z"]]);
    let partners: Partners = [("a", &["x"][..]), ("b", &["y", "z"])]
        .map(|(host, own)| (host.into(), [(1, names(own))].into_iter().collect()))
        .into_iter()
        .collect();
    let routes = |lost: &[&str]| {
        let mut router = Router::default();
        let is_reachable = |host: &str| !lost.contains(&host);
        [(); 4].map(|()| router.open_route(&stages, &partners, is_reachable, &[], 0).unwrap().concat())
    };
    assert_eq!(routes(&[]), ["ax", "by", "bz", "ax"]);
    assert_eq!(routes(&["x"]), ["by", "bz", "by", "bz"]);
    assert_eq!(routes(&["b", "x"]), ["ay", "az", "ay", "az"]);
}
