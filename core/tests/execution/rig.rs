//! What the subjects share. Most models here have one partition, from the number `x` to the number `y`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dinfer_core::error::Result;
use dinfer_core::execution::executor::{Executor, Job, Options};
use dinfer_core::execution::host::{Exchange, Host, Settings};
use dinfer_core::execution::message::{Link, Links};
use dinfer_core::execution::plan::{Destination, Plan, Replicas, Wiring};
use dinfer_core::execution::program::{Program, Schedule};
use dinfer_core::execution::retry::Retry;
use dinfer_core::execution::threads::Hooks;
use dinfer_core::execution::workload::{PartitionSpec, Run, Workload};
use dinfer_core::proto::link::TensorHandle;
use dinfer_core::tasks::{self, Task};
use dinfer_core::tensor::{DType, Name, Tensor, Value, Values, find};
use dinfer_core::transport::handles::{HandleStore, Hints, Recipient, Streams};
use dinfer_core::transport::shared_memory::Root;
use parking_lot::{Condvar, Mutex};

/// Only a test that fails waits so long.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub fn wait<T>(future: impl Future<Output = T>) -> T {
    tasks::runtime().block_on(async { tokio::time::timeout(PATIENCE, future).await }).expect("it never ended")
}

#[track_caller]
pub fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn names(names: &[&str]) -> Vec<Name> {
    names.iter().map(|name| Name::from(*name)).collect()
}

pub fn replicas(stages: &[&[&str]]) -> Replicas {
    stages.iter().map(|hosts| names(hosts)).collect()
}

pub fn tensor(data: impl Into<Bytes>) -> Value {
    let data = data.into();
    Value::Tensor(Tensor::new(DType::UInt8, vec![data.len()], data).unwrap())
}

pub fn export(
    store: &HandleStore,
    value: &Value,
    shares_memory: bool,
    streams: &mut Streams,
) -> TensorHandle {
    store.export("x", value, Hints::default(), Recipient { id: &"b".into(), shares_memory }, streams)
}

pub fn one(name: &str, number: u64) -> Values {
    vec![(name.into(), tensor(number.to_le_bytes().to_vec()))]
}

pub fn number(values: &Values, name: &str) -> u64 {
    u64::from_le_bytes(find(values, name).unwrap().tensor().unwrap().data()[..].try_into().unwrap())
}

struct Function<F>(F);

impl<F: Fn(Values, &mut Run<'_>) -> Result<Values> + Send + Sync> Workload for Function<F> {
    fn run(&self, inputs: Values, run: &mut Run<'_>) -> Result<Values> {
        self.0(inputs, run)
    }
}

pub fn workload(
    function: impl Fn(Values, &mut Run<'_>) -> Result<Values> + Send + Sync + 'static,
) -> Box<dyn Workload> {
    Box::new(Function(function))
}

impl<F: Fn(&[Arc<Exchange>]) -> Result<()> + Send + Sync> Program for Function<F> {
    fn execute(&self, requests: &[Arc<Exchange>]) -> Result<()> {
        self.0(requests)
    }
}

pub fn host(id: &str, links: &Arc<Links>) -> Arc<Host> {
    host_with(id, links, true)
}

fn host_with(id: &str, links: &Arc<Links>, lane_per_model: bool) -> Arc<Host> {
    let settings = Settings { name: "mock".into(), concurrency: 1, lane_per_model, hooks: Hooks::default() };
    Host::new(id.into(), links.clone(), settings)
}

pub fn spec(model: &str) -> PartitionSpec {
    let (model, results) = (Name::from(model), names(&["y"]));
    PartitionSpec {
        plan_id: model.clone(),
        model,
        inputs: 1,
        results,
        keeps_state: true,
        ..Default::default()
    }
}

pub fn plan(model: &str) -> Arc<Plan> {
    let (model, feeds) =
        (Name::from(model), vec![Destination { stage: 0, partition: 0, tensors: names(&["x"]) }]);
    let version = "1".into();
    Arc::new(Plan::new(Wiring {
        plan_id: model.clone(),
        model,
        version,
        feeds,
        reports: 1,
        ..Wiring::default()
    }))
}

pub fn served() -> Options {
    Options { retry: Retry::Served, ..Options::default() }
}

pub fn job(plan: &Arc<Plan>, x: u64, options: Options) -> Job {
    Job::new(plan.clone(), one("x", x), names(&["y"]), options)
}

/// An executor and the replicas of one stage, linked directly.
pub struct Rig {
    pub links: Arc<Links>,
    pub executor: Arc<Executor>,
    pub hosts: Vec<Arc<Host>>,
    pub ids: Vec<Name>,
}

impl Rig {
    pub fn new(hosts: usize) -> Self {
        Self::with_lanes(hosts, true)
    }

    pub fn with_lanes(hosts: usize, lane_per_model: bool) -> Self {
        let links = Arc::<Links>::default();
        let ids: Vec<Name> = (0..hosts).map(|place| format!("host{place}").into()).collect();
        let hosts = ids.iter().map(|id| host_with(id, &links, lane_per_model)).collect();
        Self { executor: Executor::new("driver".into(), links.clone(), true), links, hosts, ids }
    }

    /// The function is given its host's place, and `x`.
    pub fn deploy(
        &self,
        model: &str,
        function: impl Fn(usize, u64, &mut Run<'_>) -> Result<u64> + Send + Sync + 'static,
    ) -> Arc<Plan> {
        let (plan, function) = (plan(model), Arc::new(function));
        for (place, host) in self.hosts.iter().enumerate() {
            let function = function.clone();
            let own = workload(move |inputs, run| Ok(one("y", function(place, number(&inputs, "x"), run)?)));
            host.load(spec(model), own);
        }
        self.executor.route(&plan, Some(Ok([self.ids.clone()].into())));
        plan
    }

    pub fn deploy_program(
        &self,
        schedule: Schedule,
        function: impl Fn(&[Arc<Exchange>]) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Arc<Plan> {
        let plan = plan("model");
        self.hosts.iter().for_each(|host| {
            host.load_program(spec("model"), Box::new(Function(function.clone())), schedule.clone())
        });
        self.executor.route(&plan, Some(Ok([self.ids.clone()].into())));
        plan
    }

    /// Gives `y` and the number of attempts.
    pub fn start(&self, plan: &Arc<Plan>, x: u64, options: Options) -> Task<Result<(u64, u32)>> {
        let (executor, mut job) = (self.executor.clone(), job(plan, x, options));
        tasks::spawn(async move { Ok((number(&executor.run(&mut job).await?, "y"), job.report.attempts)) })
    }

    pub fn run(&self, plan: &Arc<Plan>, x: u64, options: Options) -> Result<(u64, u32)> {
        wait(self.start(plan, x, options)).unwrap()
    }

    /// Both ends lose their link, and have it again after `meanwhile`.
    pub fn relink(&self, place: usize, meanwhile: impl FnOnce()) {
        self.lose(place);
        self.hosts[place].peer_lost(&"driver".into());
        meanwhile();
        self.links.insert(self.ids[place].clone(), self.hosts[place].clone());
    }

    pub fn lose(&self, place: usize) {
        let id = &self.ids[place];
        self.links.remove(id, &self.links.get(id).unwrap());
        self.links.get("driver").unwrap().peer_lost(id);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.links.close();
        self.hosts.iter().for_each(|host| host.close());
    }
}

/// Holds runs back until it is opened.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar, AtomicUsize)>);

impl Gate {
    pub fn pass(&self) {
        let (is_open, opened, arrivals) = &*self.0;
        arrivals.fetch_add(1, SeqCst);
        opened.wait_while_for(&mut is_open.lock(), |is_open| !*is_open, 2 * PATIENCE);
    }

    pub fn arrivals(&self) -> usize {
        self.0.2.load(SeqCst)
    }

    pub fn open(&self) {
        *self.0.0.lock() = true;
        self.0.1.notify_all();
    }
}

/// A /dev/shm of one test's own.
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn create() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("dinfer-test-{}-{}", std::process::id(), COUNT.fetch_add(1, SeqCst));
        let path = std::env::temp_dir().join(name);
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub fn root(&self) -> Root {
        Root(Some(self.0.clone()))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
