//! A gateway's tables as they go in, and its counters and events as they come out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::arrays::{Passing, to_values};
use super::counters::PyCounters;
use super::execution::{PyExecutor, PyPlan, names, spans_list};
use super::program::to_dict;
use crate::execution::sequences::Limits;
use crate::gateway::batching::{Batcher, Rules};
use crate::gateway::controls::{Control, Signal};
use crate::gateway::ensemble::{Ensemble, Step};
use crate::gateway::inference::{Ended, Gateway, Settings};
use crate::gateway::models::{Catalogue, Model, Policy, Port, RecentSizes, Sizes, TimeoutLimits};
use crate::gateway::regions::Region;
use crate::gateway::request::{Input, Parameter, Request};
use crate::gateway::sampling::Sampling;
use crate::tasks::{self, Task};
use crate::tensor::{DType, Name};

const WATCH_PERIOD: Duration = Duration::from_millis(500);

/// As `dinfer.serving.gateway.ports.Port`.
#[derive(FromPyObject)]
struct PortTable {
    name: String,
    aliases: Vec<String>,
    tensor: String,
    datatype: String,
    shape: Option<Sizes>,
    shape_text: String,
    reshape: Option<Sizes>,
    optional: bool,
    labels: Vec<String>,
}

/// As `dinfer.serving.gateway.catalogue.Offer`.
#[derive(FromPyObject)]
struct OfferTable<'py> {
    policy: PolicyTable,
    batch_rows: Option<usize>,
    equal_sizes: Vec<Vec<(String, usize)>>,
    sequence_models: Vec<String>,
    contract: Option<Bound<'py, PyAny>>,
}

#[derive(FromPyObject)]
struct PolicyTable {
    max_batch: Option<usize>,
    batch_delay: f64,
    preferred_batches: Vec<usize>,
    default_priority: u64,
    default_timeout: Option<f64>,
    timeout_limits: String,
    sequence_timeout: f64,
    max_sequences: usize,
    needs_sequence: bool,
    controls: Vec<ControlTable>,
    decoupled: bool,
    generates: bool,
    steps: Vec<StepTable>,
}

#[derive(FromPyObject)]
struct ControlTable {
    tensor: String,
    kind: String,
    datatype: String,
    shape: Vec<usize>,
    values: [Vec<u8>; 2],
}

#[derive(FromPyObject)]
struct StepTable {
    model: String,
    version: String,
    inputs: BTreeMap<String, String>,
    outputs: BTreeMap<String, String>,
}

#[derive(FromPyObject)]
struct SettingsTable {
    max_request_bytes: usize,
    max_queue: usize,
    max_queue_bytes: usize,
    allow_client_shm: bool,
    log_requests: bool,
    sampling: Option<(f64, f64, f64)>,
}

fn ports(tables: Vec<PortTable>) -> PyResult<Vec<Port>> {
    let port =
        |PortTable { name, aliases, tensor, datatype, shape, shape_text, reshape, optional, labels }| {
            let dtype = DType::from_datatype(&datatype).ok_or_else(|| PyValueError::new_err(datatype))?;
            let (name, aliases, tensor) = (name.into(), names(aliases), tensor.into());
            Ok(Port { name, aliases, tensor, dtype, shape, shape_text, reshape, optional, labels })
        };
    tables.into_iter().map(port).collect()
}

fn control(ControlTable { tensor, kind, datatype, shape, values }: ControlTable) -> PyResult<Control> {
    let dtype = DType::from_datatype(&datatype).ok_or_else(|| PyValueError::new_err(datatype))?;
    let kind = match &*kind {
        "start" => Signal::Start,
        "end" => Signal::End,
        "ready" => Signal::Ready,
        _ => Signal::Id,
    };
    Ok(Control { tensor: tensor.into(), signal: kind, dtype, shape, values: values.map(Into::into) })
}

fn step(StepTable { model, version, inputs, outputs }: StepTable) -> Step {
    let pairs = |map: BTreeMap<String, String>| {
        map.into_iter().map(|(own, other)| (own.into(), other.into())).collect()
    };
    Step { model, version, inputs: pairs(inputs), outputs: pairs(outputs) }
}

pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

#[pyclass(name = "Model", frozen)]
pub struct PyModel(Arc<Model>);

#[pymethods]
impl PyModel {
    #[getter]
    fn counters(&self) -> PyCounters {
        PyCounters(self.0.statistics.clone())
    }
}

#[pyclass(name = "Gateway", frozen)]
pub struct PyGateway {
    pub gateway: Arc<Gateway>,
    _watch: Option<Task<()>>,
}

#[pymethods]
impl PyGateway {
    #[new]
    fn new(executor: &PyExecutor, settings: SettingsTable) -> PyResult<Self> {
        let SettingsTable { max_request_bytes, max_queue, max_queue_bytes, allow_client_shm, .. } = settings;
        let sampling = settings.sampling.map(|(without_parent, parent_sampled, parent_not_sampled)| {
            Sampling { without_parent, parent_sampled, parent_not_sampled }
        });
        let settings = Settings {
            max_request_bytes,
            max_queue,
            max_queue_bytes,
            allow_client_shm,
            reports_successes: settings.log_requests,
            sampling,
        };
        let gateway = Gateway::new(executor.executor.clone(), settings);
        let watched = gateway.clone();
        let watch = tasks::spawn(async move {
            loop {
                tasks::sleep(WATCH_PERIOD).await;
                watched.executor.ping();
                watched.expire_sequences();
            }
        });
        Ok(Self { gateway, _watch: Some(watch) })
    }

    fn for_trials(&self) -> Self {
        Self { gateway: self.gateway.for_trials(), _watch: None }
    }

    fn try_out<'py>(
        &self,
        model: String,
        version: String,
        inputs: &Bound<'py, PyDict>,
        sequence: &Bound<'py, PyAny>,
        replica: usize,
        seconds: f64,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let (py, values) = (inputs.py(), to_values(inputs, Passing::Tensors)?);
        let inputs = values.into_iter().filter_map(|(name, value)| Input::of(&name, value)).collect();
        let mut request = Request { model, version, inputs, ..Request::default() };
        let id = sequence
            .extract()
            .map(Parameter::Text)
            .or_else(|_| sequence.extract::<u64>().map(|id| Parameter::Whole(id.into())))?;
        request.parameters.set("sequence_id", id);
        for flag in ["sequence_start", "sequence_end"] {
            request.parameters.set(flag, Parameter::Bool(sequence.is_truthy()?));
        }
        let work = self.gateway.try_out(request, replica, Instant::now() + duration(seconds.max(0.0)));
        let answers = py.detach(|| tasks::runtime().block_on(work))?;
        answers.into_iter().map(|answer| to_dict(py, answer)).collect()
    }

    fn model(
        &self,
        plan: &PyPlan,
        offer: OfferTable<'_>,
        sides: [Vec<PortTable>; 2],
        stateful: bool,
        queues: bool,
        earlier: Option<&PyCounters>,
    ) -> PyResult<PyModel> {
        let (own, [inputs, outputs]) = (offer.policy, sides);
        let statistics = earlier.map(|counters| counters.0.clone()).unwrap_or_default();
        statistics.lock().recent.clear(); // it is judged by its own requests
        let group = |axes: Vec<(String, usize)>| {
            axes.into_iter().map(|(name, axis)| (Name::from(name), axis)).collect()
        };
        // A program's batches are made on its workers.
        let program_rows = offer.batch_rows.filter(|_| plan.0.wiring.is_program);
        let rules = Rules {
            most_rows: offer.batch_rows.filter(|_| program_rows.is_none()),
            extra_per_worker: program_rows.unwrap_or(1).saturating_sub(1),
            keeps_whole: own.max_batch.is_none(),
            delay: duration(if plan.0.wiring.is_program { 0.0 } else { own.batch_delay }),
            preferred: own.preferred_batches,
            equal_sizes: offer.equal_sizes.into_iter().map(group).collect(),
        };
        let policy = Policy {
            max_batch: own.max_batch,
            default_priority: own.default_priority,
            default_timeout: own.default_timeout.filter(|seconds| *seconds > 0.0).map(duration),
            timeout_limits: match &*own.timeout_limits {
                "request" => TimeoutLimits::Request,
                "queue" => TimeoutLimits::Queue,
                _ => TimeoutLimits::Nothing,
            },
            sequences: stateful
                .then(|| Limits { idle: duration(own.sequence_timeout), most: own.max_sequences }),
            has_contract: offer.contract.is_some(),
            needs_sequence: own.needs_sequence,
            controls: own.controls.into_iter().map(control).collect::<PyResult<_>>()?,
            is_decoupled: own.decoupled,
            generates: own.generates,
            program_batch: program_rows.map(|rows| (rows, own.batch_delay > 0.0)),
        };
        let outputs: Vec<Port> = ports(outputs)?;
        Ok(PyModel(Arc::new(Model {
            plan: plan.0.clone(),
            inputs: ports(inputs)?,
            sizes: RecentSizes::new(&outputs),
            outputs,
            policy,
            sequence_models: names(offer.sequence_models),
            batcher: queues
                .then(|| Batcher::new(rules, self.gateway.executor.clone(), Arc::clone(&statistics))),
            statistics,
            ensemble: (!own.steps.is_empty())
                .then(|| Ensemble::new(own.steps.into_iter().map(step).collect())),
        })))
    }

    fn offer(&self, models: Vec<PyRef<'_, PyModel>>, absences: HashMap<String, String>) {
        let absences = absences.into_iter().map(|(name, reason)| (name.into(), reason)).collect();
        self.gateway.offer(Catalogue::new(models.iter().map(|model| model.0.clone()).collect(), absences));
    }

    fn find(&self, name: &str, version: &str) -> PyResult<String> {
        Ok(self.gateway.find(name, version)?.plan.wiring.plan_id.to_string())
    }

    fn readiness(&self, model: &PyModel, plan: &PyPlan) -> (bool, String) {
        let Gateway { executor, .. } = &*self.gateway;
        (executor.is_ready(&plan.0).and_then(|is_ready| Ok(self.gateway.is_ready(&model.0)? && is_ready)))
            .map_or_else(|problem| (false, problem.text), |ready| (ready, String::new()))
    }

    fn sequence_hosts(&self) -> Vec<String> {
        self.gateway.sequences.hosts().iter().map(Name::to_string).collect()
    }

    fn admission(&self) -> (usize, u64) {
        let admission = self.gateway.admission.lock();
        (admission.requests, admission.refused)
    }

    fn unserved(&self) -> HashMap<&str, u64> {
        self.gateway.unserved.lock().iter().map(|(code, count)| (code.name(), *count)).collect()
    }

    fn take_ended<'py>(&self, py: Python<'py>) -> PyResult<(Vec<Bound<'py, PyAny>>, u64)> {
        let (all, left_out) = self.gateway.take_ended();
        let fields =
            |Ended { model, client_id, version, trace_context, traced, start_ns, total, error, report }| {
                let (status, text) =
                    error.map_or(("OK", String::new()), |error| (error.code.name(), error.text));
                let ran = (
                    report.attempts,
                    report.times.queue_ns,
                    report.times.compute_ns,
                    spans_list(py, &report.spans)?,
                    traced,
                );
                let (version, total_ns) =
                    (version.map(|version| version.to_string()), total.as_nanos() as u64);
                let fields = (model, client_id, version, trace_context, start_ns, total_ns, status, text);
                fields.into_pyobject(py)?.add(ran)
            };
        Ok((all.into_iter().map(fields).collect::<PyResult<_>>()?, left_out))
    }

    fn register_region(&self, name: String, key: String, offset: u64, byte_size: u64) -> PyResult<()> {
        Ok(self.gateway.regions.register(Region { name, key, offset, byte_size })?)
    }

    fn unregister_region(&self, name: &str) {
        self.gateway.regions.unregister(name);
    }

    fn regions(&self, name: &str) -> PyResult<Vec<(String, String, u64, u64)>> {
        let regions = self.gateway.regions.status(name)?.into_iter();
        Ok(regions.map(|Region { name, key, offset, byte_size }| (name, key, offset, byte_size)).collect())
    }
}
