//! A gateway in front of one host, whose model "m" gives back each input under its own name.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dinfer_core::error::{Error, Result};
use dinfer_core::execution::executor::Executor;
use dinfer_core::execution::host::{self, Host};
use dinfer_core::execution::message::Links;
use dinfer_core::execution::plan::{Destination, Plan, Wiring};
use dinfer_core::execution::workload::{PartitionSpec, Run, Workload};
use dinfer_core::gateway::batching::{Batcher, Rules};
use dinfer_core::gateway::inference::{Gateway, Inference, Settings};
use dinfer_core::gateway::models::{Catalogue, Model, Policy, Port, RecentSizes, TimeoutLimits};
use dinfer_core::gateway::request::{Input, Output, Request};
use dinfer_core::tasks;
use dinfer_core::tensor::{DType, Name, Tensor, Values, element_count, push_string, rows_of};
use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

pub const PATIENCE: Duration = Duration::from_secs(30);
/// The model rejects a tensor that begins with these bytes.
pub const POISON: &[u8] = b"poisoned";

#[derive(Default)]
pub struct Echo {
    /// The rows of each run so far.
    pub runs: Mutex<Vec<usize>>,
    /// Runs wait while it is locked for writing.
    pub gate: RwLock<()>,
}

struct Loaded(Arc<Echo>);

impl Workload for Loaded {
    fn run(&self, inputs: Values, _: &mut Run<'_>) -> Result<Values> {
        self.0.runs.lock().push(rows_of(&inputs));
        drop(self.0.gate.read());
        let mut tensors = inputs.iter().filter_map(|(_, value)| value.tensor());
        if tensors.any(|tensor| tensor.data().chunks(POISON.len()).any(|value| value == POISON)) {
            return Err(Error::input("It is poisoned."));
        }
        Ok(inputs)
    }
}

pub struct Served {
    pub gateway: Arc<Gateway>,
    pub echo: Arc<Echo>,
    host: Arc<Host>,
}

pub fn settings() -> Settings {
    Settings {
        max_request_bytes: 1 << 30,
        max_queue: 1024,
        max_queue_bytes: 2 << 30,
        allow_client_shm: true,
        reports_successes: false,
        sampling: None,
    }
}

impl Served {
    pub fn plain(dtype: DType) -> Self {
        Self::new(&[("x", dtype)], None, settings())
    }

    pub fn new(tensors: &[(&str, DType)], rules: Option<Rules>, settings: Settings) -> Self {
        let (links, echo) = (Arc::<Links>::default(), Arc::<Echo>::default());
        let names: Vec<Name> = tensors.iter().map(|(name, _)| Name::from(*name)).collect();
        let lanes = host::Settings {
            name: "echo".into(),
            concurrency: 1,
            lane_per_model: true,
            hooks: Default::default(),
        };
        let host = Host::new("host".into(), links.clone(), lanes);
        let (model, plan_id) = (Name::from("m"), Name::from("plan"));
        let spec = PartitionSpec {
            model: model.clone(),
            plan_id: plan_id.clone(),
            inputs: names.len(),
            results: names.clone(),
            ..PartitionSpec::default()
        };
        host.load(spec, Box::new(Loaded(echo.clone())));
        let feeds = vec![Destination { stage: 0, partition: 0, tensors: names }];
        let wiring = Wiring { model, version: "1".into(), plan_id, feeds, reports: 1, ..Wiring::default() };
        let (plan, executor) = (Arc::new(Plan::new(wiring)), Executor::new("gateway".into(), links, true));
        executor.route(&plan, Some(Ok([vec!["host".into()]].into())));
        let port = |(name, dtype): &(&str, DType)| Port {
            name: (*name).into(),
            aliases: Vec::new(),
            tensor: (*name).into(),
            dtype: *dtype,
            shape: None,
            shape_text: "of any shape".into(),
            reshape: None,
            optional: false,
            labels: vec!["cat".into(), "dog".into()],
        };
        let policy = Policy {
            max_batch: rules.as_ref().and_then(|rules| rules.most_rows),
            timeout_limits: if rules.is_some() { TimeoutLimits::Queue } else { TimeoutLimits::Request },
            ..Policy::default()
        };
        let model = Model {
            plan,
            inputs: tensors.iter().map(port).collect(),
            outputs: tensors.iter().map(port).collect(),
            policy,
            sequence_models: Vec::new(),
            statistics: Arc::default(),
            batcher: rules.map(|rules| Batcher::new(rules, executor.clone(), Arc::default())),
            sizes: RecentSizes::new(&[]),
            ensemble: None,
        };
        let gateway = Gateway::new(executor, settings);
        gateway.offer(Catalogue::new(vec![Arc::new(model)], HashMap::new()));
        Self { gateway, echo, host }
    }

    pub fn begin(&self, request: Request) -> Inference {
        self.gateway.begin(request, None, &http::HeaderMap::new())
    }

    pub fn infer(&self, request: Request) -> Result<Vec<Tensor>> {
        block_on(outputs_of(self.begin(request)))
    }

    pub fn queued(&self) -> usize {
        self.gateway.admission.lock().requests
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.host.close();
    }
}

pub async fn outputs_of(inference: Inference) -> Result<Vec<Tensor>> {
    inference.run(|reply| Ok(reply.outputs.into_iter().map(|output| output.tensor).collect())).await
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tasks::runtime().block_on(async { tokio::time::timeout(PATIENCE, work).await.expect("it hangs") })
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let give_up = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < give_up, "the condition never held");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// With no outputs named, all are given.
pub fn request(inputs: &[(&str, &Tensor)], outputs: &[&str]) -> Request {
    let input = |(name, tensor): &(&str, &Tensor)| Input {
        name: (*name).into(),
        datatype: tensor.dtype().datatype().into(),
        shape: tensor.shape().iter().map(|size| *size as i64).collect(),
        ..Input::default()
    };
    Request {
        model: "m".into(),
        inputs: inputs.iter().map(input).collect(),
        outputs: outputs.iter().map(|name| Output { name: (*name).into(), ..Output::default() }).collect(),
        raw: inputs.iter().map(|(_, tensor)| tensor.data().clone()).collect(),
        ..Request::default()
    }
}

pub fn tensor(dtype: DType, shape: &[usize], data: impl Into<Bytes>) -> Tensor {
    Tensor::new(dtype, shape.into(), data.into()).unwrap()
}

pub fn dtypes() -> impl Iterator<Item = DType> {
    DType::datatypes().filter_map(DType::from_datatype)
}

pub fn random_shape(random: &mut Rng) -> Vec<usize> {
    (0..random.usize(..4)).map(|_| random.usize(..4)).collect()
}

/// Its bytes are often those of a type's extremes. Its strings are UTF-8.
pub fn random_tensor(random: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let mut data = Vec::new();
    for _ in 0..element_count(shape) {
        match dtype {
            DType::Bool => data.push(random.bool().into()),
            DType::String => {
                let text = random.choice(["", "a", "é\"\\", "\0\n", "🦀,[{"]).unwrap();
                push_string(&mut data, text.as_bytes());
            }
            _ if random.u8(..4) == 0 => {
                data.extend(vec![random.choice([0, 0xff]).unwrap(); dtype.size() - 1]);
                data.push(random.choice([0, 0x7f, 0x80, 0xff]).unwrap());
            }
            _ => data.extend(random_bytes(random, dtype.size())),
        }
    }
    tensor(dtype, shape, data)
}

pub fn random_bytes(random: &mut Rng, length: usize) -> Vec<u8> {
    (0..length).map(|_| random.u8(..)).collect()
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, words: &str) {
    let text = outcome.err().map(|error| error.text);
    assert!(text.as_ref().is_some_and(|text| text.contains(words)), "expected {words:?}, but got {text:?}");
}

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

/// Also gives the size of the largest block that this thread asked for meanwhile, even if it was never touched.
pub fn measuring_memory<T>(work: impl FnOnce() -> T) -> (T, usize) {
    LARGEST.set(0);
    (work(), LARGEST.get())
}

struct Measuring;

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from the system's allocator.
        unsafe { System.dealloc(block, layout) }
    }
}
