//! A gateway in front of programs, each on a host of its own, and of ensembles. Their tensors are lists of numbers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dinfer_core::error::Result;
use dinfer_core::execution::executor::Executor;
use dinfer_core::execution::host::{self, Exchange, Host};
use dinfer_core::execution::message::Links;
use dinfer_core::execution::plan::{Destination, Plan, Wiring};
use dinfer_core::execution::program::{Program, Schedule};
use dinfer_core::execution::sequences::Limits;
use dinfer_core::execution::workload::PartitionSpec;
use dinfer_core::gateway::ensemble::{Ensemble, Step};
use dinfer_core::gateway::inference::Gateway;
use dinfer_core::gateway::models::{Catalogue, Model, Policy, Port, RecentSizes};
use dinfer_core::gateway::request::{Parameter, Reply, Request};
use dinfer_core::tasks::{self, Task};
use dinfer_core::tensor::{DType, Name, Value, Values, find};
use tokio::sync::mpsc;

use crate::support::{block_on, request, settings, tensor};

/// Each output's name and numbers.
pub type Answer = Vec<(String, Vec<u8>)>;

struct Function<F>(F);

impl<F: Fn(&[Arc<Exchange>]) -> Result<()> + Send + Sync> Program for Function<F> {
    fn execute(&self, requests: &[Arc<Exchange>]) -> Result<()> {
        self.0(requests)
    }
}

pub struct Server {
    pub gateway: Arc<Gateway>,
    links: Arc<Links>,
    pub hosts: Vec<Arc<Host>>,
    models: Vec<Arc<Model>>,
}

impl Server {
    pub fn new() -> Self {
        let links = Arc::<Links>::default();
        let gateway = Gateway::new(Executor::new("gateway".into(), links.clone(), true), settings());
        Self { gateway, links, hosts: Vec::new(), models: Vec::new() }
    }

    /// It answers each request with a `y` for its `x`.
    pub fn function(
        &mut self,
        name: &str,
        function: impl Fn(&Arc<Exchange>, u8) -> Result<u8> + Send + Sync + 'static,
    ) {
        self.program(name, Policy::default(), Schedule::default(), move |requests| {
            requests[0].end(function(&requests[0], x_of(&requests[0])).map(|y| one("y", y)));
            Ok(())
        });
    }

    /// It answers `x` with each number below that.
    pub fn counter(&mut self, name: &str) {
        self.program(
            name,
            Policy { is_decoupled: true, ..Policy::default() },
            Schedule::default(),
            |requests| {
                (0..x_of(&requests[0])).for_each(|y| requests[0].send(one("y", y)));
                requests[0].end(Ok(Values::new()));
                Ok(())
            },
        );
    }

    pub fn program(
        &mut self,
        name: &str,
        policy: Policy,
        schedule: Schedule,
        function: impl Fn(&[Arc<Exchange>]) -> Result<()> + Send + Sync + 'static,
    ) {
        let id = Name::from(format!("host{}", self.hosts.len()));
        let lanes = host::Settings {
            name: "python".into(),
            concurrency: 1,
            lane_per_model: true,
            hooks: Default::default(),
        };
        let host = Host::new(id.clone(), self.links.clone(), lanes);
        let spec = PartitionSpec { model: name.into(), plan_id: name.into(), ..PartitionSpec::default() };
        host.load_program(spec, Box::new(Function(function)), schedule);
        self.hosts.push(host);
        let feeds = vec![Destination { stage: 0, partition: 0, tensors: Vec::new() }];
        let wiring = Wiring { feeds, reports: 1, is_program: true, ..Wiring::default() };
        self.add(name, wiring, vec![vec![id]], policy, None);
    }

    /// Each step is a model, the tensors that are its `x` and perhaps its `z`, and the one that is its `y`.
    pub fn ensemble(&mut self, name: &str, is_decoupled: bool, steps: &[(&str, &[&str], &str)]) {
        let step = |(model, inputs, output): &(&str, &[&str], &str)| Step {
            model: (*model).into(),
            version: String::new(),
            inputs: ["x", "z"]
                .iter()
                .zip(*inputs)
                .map(|(own, name)| ((*own).into(), (*name).into()))
                .collect(),
            outputs: vec![("y".into(), (*output).into())],
        };
        let (ensemble, policy) =
            (Ensemble::new(steps.iter().map(step).collect()), Policy { is_decoupled, ..Policy::default() });
        self.add(name, Wiring::default(), Vec::new(), policy, Some(ensemble));
    }

    fn add(
        &mut self,
        name: &str,
        wiring: Wiring,
        hosts: Vec<Vec<Name>>,
        policy: Policy,
        ensemble: Option<Ensemble>,
    ) {
        let plan = Arc::new(Plan::new(Wiring {
            model: name.into(),
            version: "1".into(),
            plan_id: name.into(),
            ..wiring
        }));
        self.gateway.executor.route(&plan, Some(Ok(hosts.into())));
        let port = |name: &str| Port {
            name: name.into(),
            aliases: Vec::new(),
            tensor: name.into(),
            dtype: DType::UInt8,
            shape: None,
            shape_text: String::new(),
            reshape: None,
            optional: name == "z",
            labels: Vec::new(),
        };
        self.models.push(Arc::new(Model {
            plan,
            inputs: vec![port("x"), port("z")],
            outputs: vec![port("y"), port("w")],
            policy,
            sequence_models: Vec::new(),
            statistics: Arc::default(),
            batcher: None,
            sizes: RecentSizes::new(&[]),
            ensemble,
        }));
        self.gateway.offer(Catalogue::new(self.models.clone(), HashMap::new()));
    }

    /// Gives every answer that has outputs.
    pub fn start(&self, request: Request) -> Task<Result<Vec<Answer>>> {
        let inference = self.gateway.begin(request, None, &http::HeaderMap::new());
        let read = |reply: Reply<'_>| {
            Ok(Answer::from_iter(
                reply.outputs.iter().map(|output| (output.name.to_string(), output.tensor.data().to_vec())),
            ))
        };
        tasks::spawn(async move {
            let (sender, mut receiver) = mpsc::channel(1 << 16);
            let last = inference.stream(&sender, read).await?;
            Ok(std::iter::from_fn(|| receiver.try_recv().ok())
                .chain([last])
                .filter(|answer| !answer.is_empty())
                .collect())
        })
    }

    pub fn run(&self, request: Request) -> Result<Vec<u8>> {
        ys_of(self.start(request))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.links.close();
        self.hosts.iter().for_each(|host| host.close());
    }
}

pub fn ys_of(task: Task<Result<Vec<Answer>>>) -> Result<Vec<u8>> {
    Ok(block_on(task)
        .unwrap()?
        .into_iter()
        .flatten()
        .filter(|(name, _)| name == "y")
        .flat_map(|(_, y)| y)
        .collect())
}

pub fn ask(model: &str, x: &[u8]) -> Request {
    Request { model: model.into(), ..request(&[("x", &tensor(DType::UInt8, &[x.len()], x.to_vec()))], &[]) }
}

pub fn step(model: &str, x: u8, sequence: i128, starts: bool, ends: bool) -> Request {
    let mut request = ask(model, &[x]);
    request.parameters.set("sequence_id", Parameter::Whole(sequence));
    request.parameters.set("sequence_start", Parameter::Bool(starts));
    request.parameters.set("sequence_end", Parameter::Bool(ends));
    request
}

pub fn stateful() -> Policy {
    Policy {
        sequences: Some(Limits { idle: Duration::MAX, most: 100 }),
        needs_sequence: true,
        ..Policy::default()
    }
}

pub fn one(name: &str, number: u8) -> Values {
    vec![(name.into(), Value::Tensor(tensor(DType::UInt8, &[1], vec![number])))]
}

pub fn first(values: &Values, name: &str) -> Option<u8> {
    Some(find(values, name)?.tensor()?.data()[0])
}

pub fn x_of(request: &Exchange) -> u8 {
    first(&request.take_inputs(), "x").unwrap()
}
