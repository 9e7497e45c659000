//! Chooses a replica for each stage: the least busy, but any healthy one before one that is in trouble.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::plan::Partners;
use crate::error::{Error, Result};
use crate::tensor::Name;

/// A hop to another machine must be clearly the less busy. Its load counts this many times, and this much more.
const FAR_FACTOR: f64 = 1.25;
const FAR_REQUESTS: f64 = 1.5;

#[derive(Default)]
pub struct Router {
    /// The requests in flight, by each host on their routes.
    load: FxHashMap<Name, usize>,
    avoided_until: FxHashMap<Name, Instant>,
    /// The hosts that have fallen silent, or have asked to be avoided.
    pub unwell: FxHashSet<Name>,
    machines: FxHashMap<Name, Name>,
    has_rivals: bool,
}

impl Router {
    /// Takes each host's machine. Rivals are other gateways, which send to the same hosts.
    pub fn locate(&mut self, machines: FxHashMap<Name, Name>, has_rivals: bool) {
        (self.machines, self.has_rivals) = (machines, has_rivals);
    }

    pub fn is_healthy(&self, host: &str) -> bool {
        !self.unwell.contains(host)
            && self.avoided_until.get(host).is_none_or(|until| Instant::now() >= *until)
    }

    /// Hosts that wait for `batch` requests get that many each, one host after another.
    ///
    /// A route keeps to partners where it can, since tensors between others go through the driver.
    pub fn open_route(
        &mut self,
        replicas: &[Vec<Name>],
        partners: &Partners,
        is_reachable: impl Fn(&str) -> bool,
        shunned: &[Name],
        batch: usize,
    ) -> Result<Vec<Name>> {
        let mut route: Vec<Name> = Vec::with_capacity(replicas.len());
        let linked = |host: &Name, stage: usize| partners.get(host)?.get(&stage);
        for (stage, hosts) in replicas.iter().enumerate() {
            // Each gateway sees only its own load, so all of them would otherwise pick the same host.
            let first = if self.has_rivals { fastrand::usize(..hosts.len().max(1)) } else { 0 };
            let candidates = hosts[first..].iter().chain(&hosts[..first]).filter(|host| is_reachable(host));
            let rank = |host: &&Name| {
                let (load, batch) = (self.load_of(host), batch.max(1));
                let load = (load / batch * batch + batch - 1 - load % batch) as f64;
                let is_far =
                    route.last().is_some_and(|last| self.machines.get(last) != self.machines.get(*host));
                let load = if is_far { FAR_FACTOR * load + FAR_REQUESTS } else { load };
                let is_apart =
                    |earlier: &&Name| linked(earlier, stage).is_some_and(|own| !own.contains(host));
                // To choose a host is also to choose among its partners in the next stage.
                let ahead = linked(host, stage + 1).map_or(Some(0), |own| {
                    let usable = own.iter().filter(|next| self.is_healthy(next) && is_reachable(next));
                    usable.map(|next| self.load_of(next)).min()
                });
                let relays = route.iter().filter(is_apart).count() + usize::from(ahead.is_none());
                let load = load + ahead.unwrap_or(0) as f64;
                (!self.is_healthy(host), shunned.contains(host), relays, load.to_bits())
            };
            let chosen = candidates.min_by_key(rank).cloned();
            let unreachable = || Error::unavailable(format!("No worker of stage {stage} can be reached."));
            route.push(chosen.ok_or_else(unreachable)?);
        }
        for host in &route {
            *self.load.entry(host.clone()).or_default() += 1;
        }
        Ok(route)
    }

    fn load_of(&self, host: &str) -> usize {
        self.load.get(host).copied().unwrap_or(0)
    }

    pub fn close_route(&mut self, route: &[Name]) {
        for host in route {
            if let Some(load) = self.load.get_mut(host) {
                *load -= 1;
                if *load == 0 {
                    self.load.remove(host);
                }
            }
        }
    }

    pub fn avoid(&mut self, host: Name, duration: Duration) {
        self.avoided_until.insert(host, Instant::now() + duration);
    }

    pub fn forget(&mut self, host: &str) {
        self.avoided_until.remove(host);
        self.unwell.remove(host);
    }
}
