//! A plan as execution needs it: who sends which tensors where.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::quarantine::Record;
use crate::error::{Code, Error, Result};
use crate::tensor::{Name, Values};
use crate::wording::quoted;

/// For each stage, the hosts that have its partitions.
pub type Replicas = Arc<[Vec<Name>]>;

/// For a host and a later stage, the hosts there that it has links to. With no entry it has links to all.
pub type Partners = FxHashMap<Name, FxHashMap<usize, Vec<Name>>>;

#[derive(Clone, Debug)]
pub struct Destination {
    pub stage: usize,
    pub partition: u32,
    pub tensors: Vec<Name>,
}

/// What a driver needs to run one model.
#[derive(Debug, Default)]
pub struct Wiring {
    pub model: Name,
    pub version: Name,
    pub plan_id: Name,
    pub feeds: Vec<Destination>,
    /// How many partitions send the driver a result.
    pub reports: usize,
    /// The outputs that no layer computes, and what stands in for each input that a job may lack.
    pub constants: Values,
    /// For each variable that travels with the steps of a sequence: its input, and its output if it changes.
    pub shared_variables: Vec<(Name, Option<Name>)>,
    /// If so, its one partition gets whatever inputs a job has.
    pub is_program: bool,
}

/// A plan on its hosts. All that is known of it ends with it.
#[derive(Debug)]
pub struct Plan {
    pub wiring: Wiring,
    /// Or why it takes no requests.
    routes: RwLock<Result<Replicas>>,
    pub partners: RwLock<Partners>,
    pub(super) quarantine: Mutex<Record>,
    requests: AtomicUsize,
    pub(super) sequences: AtomicUsize,
}

impl Plan {
    pub fn new(wiring: Wiring) -> Self {
        let routes = RwLock::new(Err(unloaded(&wiring)));
        let (partners, quarantine) = Default::default();
        Self { wiring, routes, partners, quarantine, requests: 0.into(), sequences: 0.into() }
    }

    pub fn replicas(&self) -> Result<Replicas> {
        self.routes.read().clone()
    }

    pub fn workers(&self) -> usize {
        self.routes.read().as_ref().map_or(0, |replicas| replicas.iter().map(Vec::len).sum())
    }

    pub(super) fn set_routes(&self, routes: Option<Result<Replicas>>) {
        *self.routes.write() = routes.unwrap_or_else(|| Err(unloaded(&self.wiring)));
    }

    /// Counts a request, so that the plan is not unloaded before that has ended.
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.requests.fetch_add(1, SeqCst);
        Hold(self.clone())
    }

    pub fn requests(&self) -> usize {
        self.requests.load(SeqCst)
    }

    pub fn sequences(&self) -> usize {
        self.sequences.load(SeqCst)
    }
}

pub struct Hold(Arc<Plan>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, SeqCst);
    }
}

fn unloaded(wiring: &Wiring) -> Error {
    let text = format!("Version {} of {} has been unloaded.", wiring.version, quoted(&wiring.model));
    Error::new(Code::NotFound, text)
}
