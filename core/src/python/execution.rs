//! Plans, and the executor as a caller in this process uses it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::arrays::{Passing, to_object, to_values};
use crate::error::Error;
use crate::execution::caller::Caller;
use crate::execution::executor::{Executor, Job, Options, Placement};
use crate::execution::message::Links;
use crate::execution::plan::{Destination, Plan, Wiring};
use crate::execution::retry::Retry;
use crate::execution::sequences::{Limits, SequenceId, Sequences, Start, Step};
use crate::execution::span::Span;
use crate::tensor::{Name, find};

/// How soon a caller that waits notices Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);
const UNLIMITED: Limits = Limits { idle: Duration::MAX, most: usize::MAX };

pub fn names(strings: Vec<String>) -> Vec<Name> {
    strings.into_iter().map(Name::from).collect()
}

pub fn destinations(list: &Bound<'_, PyAny>) -> PyResult<Vec<Destination>> {
    let list: Vec<(usize, u32, Vec<String>)> = list.extract()?;
    Ok(list
        .into_iter()
        .map(|(stage, partition, own)| Destination { stage, partition, tensors: names(own) })
        .collect())
}

pub fn name_of(object: &Bound<'_, PyAny>, attribute: &str) -> PyResult<Name> {
    Ok(object.getattr(attribute)?.extract::<&str>()?.into())
}

pub fn spans_list<'py>(py: Python<'py>, spans: &[Span]) -> PyResult<Bound<'py, PyList>> {
    let (list, class) = (PyList::empty(py), py.import("dinfer.runtime.telemetry.spans")?.getattr("Span")?);
    for span in spans {
        let when =
            (&span.kind, &span.name, &span.host, span.partition, span.request, span.start_ns, span.end_ns);
        let what = (&span.op, span.bytes, &span.way, &span.source, span.source_partition, span.sent_ns);
        list.append(class.call1(when.into_pyobject(py)?.add(what)?.cast_into::<PyTuple>()?)?)?;
    }
    Ok(list)
}

#[pyclass(name = "Links", frozen)]
pub struct PyLinks {
    pub links: Arc<Links>,
    pub passing: Passing,
}

#[pymethods]
impl PyLinks {
    #[new]
    fn new() -> Self {
        Self { links: Arc::default(), passing: Passing::Objects }
    }

    fn __contains__(&self, peer: &str) -> bool {
        self.links.contains(peer)
    }

    fn close(&self) {
        self.links.close();
    }
}

#[pyclass(name = "Plan", frozen)]
pub struct PyPlan(pub Arc<Plan>);

#[pymethods]
impl PyPlan {
    #[getter]
    fn requests(&self) -> usize {
        self.0.requests()
    }

    #[getter]
    fn sequences(&self) -> usize {
        self.0.sequences()
    }
}

#[pyclass(name = "Executor", frozen)]
pub struct PyExecutor {
    pub executor: Arc<Executor>,
    sequences: Arc<Sequences<()>>,
    passing: Passing,
}

#[pymethods]
impl PyExecutor {
    #[new]
    #[pyo3(signature = (peer_id, links, served=false))]
    fn new(peer_id: &str, links: &PyLinks, served: bool) -> Self {
        let executor = Executor::new(peer_id.into(), links.links.clone(), served);
        Self { sequences: Sequences::new(executor.clone()), executor, passing: links.passing }
    }

    fn plan(&self, wiring: &Bound<'_, PyAny>) -> PyResult<PyPlan> {
        let mut constants = to_values(wiring.getattr("defaults")?.cast()?, self.passing)?;
        constants.extend(to_values(wiring.getattr("constant_outputs")?.cast()?, self.passing)?);
        let mut shared_variables = Vec::new();
        for variable in wiring.getattr("shared_variables")?.try_iter()? {
            let variable = variable?;
            let after = Some(name_of(&variable, "after")?).filter(|after| !after.is_empty());
            shared_variables.push((name_of(&variable, "before")?, after));
        }
        Ok(PyPlan(Arc::new(Plan::new(Wiring {
            model: name_of(wiring, "name")?,
            version: name_of(wiring, "version")?,
            plan_id: name_of(wiring, "plan_id")?,
            feeds: destinations(&wiring.getattr("feeds")?)?,
            reports: wiring.getattr("reports")?.extract()?,
            constants,
            shared_variables,
            is_program: wiring.getattr("is_program")?.extract()?,
        }))))
    }

    #[pyo3(signature = (plan, replicas, problem=""))]
    fn route(&self, plan: &PyPlan, replicas: Option<Vec<Vec<String>>>, problem: &str) {
        let replicas = replicas.map(|replicas| replicas.into_iter().map(names).collect());
        let routes = replicas
            .map(|replicas| if problem.is_empty() { Ok(replicas) } else { Err(Error::model(problem)) });
        self.executor.route(&plan.0, routes);
    }

    fn pair(&self, plan: &PyPlan, partners: HashMap<String, HashMap<usize, Vec<String>>>) {
        let by_stage =
            |own: HashMap<_, _>| own.into_iter().map(|(stage, hosts)| (stage, names(hosts))).collect();
        *plan.0.partners.write() =
            partners.into_iter().map(|(host, own)| (host.into(), by_stage(own))).collect();
    }

    fn locate(&self, machines: HashMap<String, String>, has_rivals: bool) {
        self.executor.locate(
            machines.into_iter().map(|(host, machine)| (host.into(), machine.into())).collect(),
            has_rivals,
        );
    }

    fn hosts_in_use(&self, plan: &PyPlan) -> Vec<String> {
        self.executor.hosts_in_use(&plan.0).iter().map(Name::to_string).collect()
    }

    #[getter]
    fn retries(&self) -> u64 {
        self.executor.retries.load(Relaxed)
    }

    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (plan, inputs, outputs, sequence="", *, retry="transient", replica=0, traced=false, layers=false, report=None))]
    fn run<'py>(
        &self,
        plan: &PyPlan,
        inputs: &Bound<'py, PyDict>,
        outputs: &Bound<'py, PyAny>,
        sequence: &str,
        retry: &str,
        replica: usize,
        traced: bool,
        layers: bool,
        report: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, plan, caller) = (inputs.py(), &plan.0, Caller::current());
        let retry = match retry {
            "transient" => Retry::Transient,
            "trial" => Retry::Trial,
            _ => Retry::Never,
        };
        // Sequences are spread over the replicas, and each then stays on its own.
        let placement = if sequence.is_empty() { Placement::Nth(replica) } else { Placement::Any };
        let options =
            Options { retry, placement, traced, layers, caller: Some(caller.clone()), ..Options::default() };
        let wanted = outputs
            .try_iter()?
            .map(|name| Ok(Name::from(name?.extract::<&str>()?)))
            .collect::<PyResult<_>>()?;
        let mut job = Job::new(plan.clone(), to_values(inputs, self.passing)?, wanted, options);
        let park = || {
            py.detach(|| std::thread::park_timeout(SIGNAL_PERIOD));
            py.check_signals()
        };
        let outcome = if sequence.is_empty() {
            caller.block_on(self.executor.run(&mut job), park)?
        } else {
            let step = Step { id: SequenceId::Text(sequence.into()), start: Start::IfNew, ends: false };
            let turn = self.sequences.enter(plan, &step, UNLIMITED, vec![(plan.clone(), ())])?;
            caller.block_on(turn.run(&mut job), park)?
        };
        if let Some(report) = report {
            report.call1((job.report.times.compute_ns, spans_list(py, &job.report.spans)?))?;
        }
        let results = PyDict::new(py);
        for (name, value) in outcome? {
            // What is leased, or is the caller's or the plan's own, must not be handed out as it is.
            let is_shared = find(&job.order.inputs, &name).or(find(&plan.wiring.constants, &name)).is_some();
            let mut object = to_object(py, &value)?;
            if is_shared || self.passing == Passing::Tensors {
                object = py.import("copy")?.call_method1("copy", (object,))?;
            }
            results.set_item(&*name, object)?;
        }
        Ok(results)
    }

    fn sequence_hosts(&self) -> Vec<String> {
        self.sequences.hosts().iter().map(Name::to_string).collect()
    }

    fn end_sequence(&self, plan: &PyPlan, sequence: String) {
        self.sequences.end(&plan.0, &SequenceId::Text(sequence));
    }
}
