//! A host, and the Python workloads that it runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::arrays::{Passing, to_object, to_value};
use super::errors::from_exception;
use super::execution::{PyLinks, destinations, name_of, names, spans_list};
use super::program::{PyProgram, schedule_of};
use crate::error::{Error, Result};
use crate::execution::host::{Host, Settings};
use crate::execution::span::Span;
use crate::execution::threads::Hooks;
use crate::execution::workload::{LayerTime, PartitionSpec, Run, Timing, Workload};
use crate::tensor::{Name, Values};

const HOOKS: Hooks = Hooks {
    // The thread keeps one state in the interpreter, and so its thread-local values, for all its runs.
    around_thread: |body| _ = Python::try_attach(|py| py.detach(body)),
    // What was dropped without the GIL is freed now, since it may hold a lease.
    after_run: || _ = Python::try_attach(|_| {}),
};

/// The workload that a sequence began on, and its state.
type Memory = (Py<PyAny>, Py<PyDict>);

/// A `LoadedPartition`. That is asked only when there is more to do than call its workload.
struct PyWorkload {
    partition: Py<PyAny>,
    backend: Name,
    outputs: Vec<(Name, Py<PyString>)>,
    keeps_state: bool,
    passing: Passing,
}

impl Workload for PyWorkload {
    fn run(&self, inputs: Values, run: &mut Run<'_>) -> Result<Values> {
        Python::attach(|py| {
            let arrays = PyDict::new(py);
            let filled = inputs
                .into_iter()
                .try_for_each(|(name, value)| arrays.set_item(&*name, to_object(py, &value)?));
            let outputs = filled.and_then(|()| self.call(&arrays, run)).map_err(|raised| {
                arrays.clear(); // the exception's traceback may hold this dictionary, and with it their leases
                from_exception(py, raised, self.passing == Passing::Objects)
            })?;
            let value = |(name, key): &(Name, Py<PyString>)| {
                Ok((name.clone(), to_value(outputs.get_item(key)?, self.passing)?))
            };
            let unusable = |raised| {
                Error::internal(format!("The outputs of {} cannot be passed on: {raised}", self.backend))
            };
            self.outputs.iter().map(value).collect::<PyResult<_>>().map_err(unusable)
        })
    }
}

impl PyWorkload {
    fn call<'py>(&self, inputs: &Bound<'py, PyDict>, run: &mut Run<'_>) -> PyResult<Bound<'py, PyAny>> {
        let (py, partition) = (inputs.py(), self.partition.bind(inputs.py()));
        let known = run.memory.as_ref().and_then(|memory| memory.as_ref()?.downcast_ref::<Memory>());
        let known = known.map(|(workload, state)| (workload.bind(py).clone(), state.bind(py).clone()));
        let (workload, state) = match &known {
            Some((workload, state)) => (workload.clone(), Some(state.clone())),
            None => {
                (partition.getattr(intern!(py, "preferred"))?, run.memory.is_some().then(|| PyDict::new(py)))
            }
        };
        let is_direct = !workload.is_none() && run.timing.is_none();
        let (outputs, workload, state) = match is_direct
            .then(|| workload.call_method1(intern!(py, "run"), (inputs, py.None(), &state)))
        {
            Some(Ok(outputs)) => (outputs, workload, state),
            Some(Err(raised)) if !raised.is_instance_of::<PyException>(py) => return Err(raised),
            failed => {
                let problem = failed.and_then(PyResult::err).map(|raised| raised.into_value(py));
                let timer = run.timing.as_ref().map(|_| partition.call_method0("new_timer")).transpose()?;
                let outcome =
                    partition.call_method1("run", (inputs, known, state.is_some(), &timer, problem));
                if let Some(timer) = timer {
                    run.timing = Some(read_timer(&timer)?);
                }
                outcome?.extract()?
            }
        };
        if let Some((memory, state)) =
            run.memory.as_mut().zip(state).filter(|(_, state)| self.keeps_state || !state.is_empty())
        {
            **memory = Some(Box::new((workload.unbind(), state.unbind()) as Memory));
        }
        Ok(outputs)
    }
}

fn read_timer(timer: &Bound<'_, PyAny>) -> PyResult<Timing> {
    let (now_ns, now): (i64, _) =
        (timer.py().import("time")?.call_method0("monotonic_ns")?.extract()?, Instant::now());
    let moment = |object: &Bound<'_, PyAny>, name| {
        let ago = now_ns.saturating_sub(object.getattr(name)?.extract()?).max(0);
        PyResult::Ok(now.checked_sub(Duration::from_nanos(ago as u64)).unwrap_or(now))
    };
    let mut layers = Vec::new();
    for layer in timer.getattr("layers")?.try_iter()? {
        let layer = layer?;
        let (name, op) = (layer.getattr("name")?.extract()?, layer.getattr("op")?.extract()?);
        layers.push(LayerTime {
            name,
            op,
            start: moment(&layer, "start_ns")?,
            end: moment(&layer, "end_ns")?,
        });
    }
    Ok(Timing { start: moment(timer, "start_ns")?, end: moment(timer, "end_ns")?, layers })
}

#[pyclass(name = "Host", frozen)]
pub struct PyHost {
    pub host: Arc<Host>,
    backend: Name,
    passing: Passing,
}

#[pymethods]
impl PyHost {
    #[new]
    fn new(peer_id: &str, links: &PyLinks, backend: &str, concurrency: usize, lane_per_model: bool) -> Self {
        let settings = Settings { name: backend.into(), concurrency, lane_per_model, hooks: HOOKS };
        Self {
            host: Host::new(peer_id.into(), links.links.clone(), settings),
            backend: backend.into(),
            passing: links.passing,
        }
    }

    fn load(&self, partition: Bound<'_, PyAny>) -> PyResult<()> {
        let (py, own) = (partition.py(), partition.getattr("spec")?);
        let (key, subgraph) = (own.getattr("key")?, own.getattr("subgraph")?);
        let spec = PartitionSpec {
            model: name_of(&key, "model")?,
            plan_id: name_of(&key, "plan_id")?,
            index: key.getattr("position")?.extract()?,
            inputs: subgraph.getattr("inputs")?.len()?,
            boundary: names(partition.getattr("boundary")?.extract()?),
            destinations: destinations(&own.getattr("destinations")?)?,
            results: names(own.getattr("results")?.extract()?),
            keeps_state: partition.getattr("keeps_state")?.extract()?,
        };
        if let Some(program) = partition.getattr("program")?.extract::<Option<Bound<'_, PyAny>>>()? {
            return self.load_program(&spec.model, &spec.plan_id, program);
        }
        let mut passed: Vec<_> =
            spec.destinations.iter().flat_map(|each| &each.tensors).chain(&spec.results).collect();
        passed.sort();
        passed.dedup();
        let workload = PyWorkload {
            partition: partition.unbind(),
            backend: self.backend.clone(),
            outputs: passed
                .into_iter()
                .map(|name| (name.clone(), PyString::new(py, name).unbind()))
                .collect(),
            keeps_state: spec.keeps_state,
            passing: self.passing,
        };
        self.host.load(spec, Box::new(workload));
        Ok(())
    }

    fn load_program(&self, model: &str, plan_id: &str, program: Bound<'_, PyAny>) -> PyResult<()> {
        let spec = PartitionSpec { model: model.into(), plan_id: plan_id.into(), ..PartitionSpec::default() };
        let schedule = schedule_of(&program)?;
        self.host.load_program(spec, Box::new(PyProgram(program.unbind())), schedule);
        Ok(())
    }

    fn unload(&self, plan_id: &str) {
        self.host.unload(plan_id);
    }

    fn close(&self) {
        self.host.close();
    }

    fn totals(&self, plan_id: &str, index: u32) -> (u64, u64, u64, u64, u64) {
        let totals = self.host.totals(plan_id, index);
        (totals.runs, totals.failures, totals.queue_ns, totals.compute_ns, totals.boundary_bytes)
    }

    #[getter]
    fn queued(&self) -> usize {
        self.host.queued()
    }

    #[getter]
    fn live_sequences(&self) -> usize {
        self.host.live_sequences()
    }

    fn listen(&self, listener: Option<Py<PyAny>>, layers: bool) {
        let listener = listener.map(|listener| {
            move |spans: &[Span]| {
                let tell = |py: Python<'_>| listener.call1(py, (spans_list(py, spans)?,)).map(drop);
                Python::attach(|py| tell(py).unwrap_or_else(|error| error.write_unraisable(py, None)));
            }
        });
        self.host.set_listener(listener.map(|listener| (Arc::new(listener) as _, layers)));
    }

    fn begin_stopping(&self) {
        self.host.begin_stopping();
    }

    fn beat(&self) {
        self.host.beat();
    }

    fn blockage(&self) -> Option<(f64, Option<(f64, f64)>)> {
        let seconds = |(age, slow): (Duration, Duration)| (age.as_secs_f64(), slow.as_secs_f64());
        self.host.blockage().map(|blockage| (blockage.age.as_secs_f64(), blockage.abandoned.map(seconds)))
    }
}
