//! Python's programs, their requests, and their calls to other models.

use std::convert::Infallible;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio_util::sync::CancellationToken;

use super::arrays::{Passing, to_object, to_values};
use super::errors::from_exception;
use super::execution::names;
use super::gateway::duration;
use crate::error::Result;
use crate::execution::caller::Caller;
use crate::execution::host::{Exchange, ModelCall};
use crate::execution::message::Call;
use crate::execution::program::{Program, Schedule};
use crate::proto::link::envelope::SequenceId;
use crate::tensor::Values;

/// A `dinfer.runtime.program.Program`.
pub struct PyProgram(pub Py<PyAny>);

impl Program for PyProgram {
    fn execute(&self, requests: &[Arc<Exchange>]) -> Result<()> {
        Python::attach(|py| {
            let requests: Vec<_> = requests.iter().cloned().map(PyExchange).collect();
            let outcome = self.0.call_method1(py, intern!(py, "execute"), (requests,));
            outcome.map(drop).map_err(|raised| from_exception(py, raised, false))
        })
    }
}

pub fn schedule_of(program: &Bound<'_, PyAny>) -> PyResult<Schedule> {
    let (most_rows, delay, preferred, ragged, slots) = program.getattr("schedule")?.extract()?;
    let thread: Option<PyRef<'_, PyProgramThread>> = program.getattr("thread")?.extract()?;
    let thread = thread.map(|thread| thread.caller.clone());
    Ok(Schedule { most_rows, delay: duration(delay), preferred, ragged: names(ragged), slots, thread })
}

pub fn to_dict(py: Python<'_>, values: Values) -> PyResult<Bound<'_, PyDict>> {
    let arrays = PyDict::new(py);
    values.iter().try_for_each(|(name, value)| arrays.set_item(&**name, to_object(py, value)?))?;
    Ok(arrays)
}

#[pyclass(name = "ProgramThread", frozen)]
pub struct PyProgramThread {
    caller: Arc<Caller>,
    stopped: CancellationToken,
}

#[pymethods]
impl PyProgramThread {
    #[new]
    fn new() -> Self {
        Self { caller: Caller::current(), stopped: CancellationToken::new() }
    }

    fn serve(&self, py: Python<'_>) {
        let park = || {
            Python::attach(|_| {}); // frees what was dropped without the GIL, which may hold a lease
            std::thread::park();
            Ok::<_, Infallible>(())
        };
        let Ok(()) = py.detach(|| self.caller.block_on(self.stopped.cancelled(), park));
    }

    fn stop(&self) {
        self.stopped.cancel();
    }
}

#[pyclass(name = "Exchange", frozen)]
pub struct PyExchange(Arc<Exchange>);

#[pymethods]
impl PyExchange {
    #[getter]
    fn id(&self) -> &str {
        &self.0.envelope().id
    }

    #[getter]
    fn sequence_id<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(match self.0.envelope().sequence_id.as_ref().unwrap_or(&SequenceId::Number(0)) {
            SequenceId::Number(number) => number.into_pyobject(py)?.into_any(),
            SequenceId::Text(text) => text.into_pyobject(py)?.into_any(),
        })
    }

    #[getter]
    fn starts(&self) -> bool {
        self.0.envelope().starts
    }

    #[getter]
    fn ends(&self) -> bool {
        self.0.envelope().ends
    }

    #[getter]
    fn slot(&self) -> usize {
        self.0.slot
    }

    #[getter]
    fn parameters(&self) -> &str {
        &self.0.envelope().parameters
    }

    #[getter]
    fn timeout(&self) -> u64 {
        self.0.envelope().timeout_microseconds
    }

    #[getter]
    fn outputs(&self) -> Vec<&str> {
        self.0.request.outputs.iter().map(|name| &**name).collect()
    }

    #[getter]
    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    #[getter]
    fn has_ended(&self) -> bool {
        self.0.has_ended()
    }

    #[getter]
    fn has_room(&self) -> bool {
        self.0.has_room()
    }

    #[getter]
    fn leads_back(&self) -> bool {
        self.0.request.nested
    }

    fn is_model_ready(&self, py: Python<'_>, model: String, version: String) -> bool {
        let call = Call { model, version, asks_readiness: true, ..Call::default() };
        py.detach(|| ModelCall::start(std::slice::from_ref(&self.0), call, Values::new())?.next()).is_ok()
    }

    fn take_inputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.0.take_inputs())
    }

    fn send(&self, outputs: &Bound<'_, PyDict>) -> PyResult<()> {
        let values = to_values(outputs, Passing::Tensors)?;
        outputs.py().detach(|| self.0.send(values));
        Ok(())
    }

    fn finish(&self, py: Python<'_>, outputs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        let values = outputs.map(|outputs| to_values(outputs, Passing::Tensors)).transpose()?;
        py.detach(|| self.0.end(Ok(values.unwrap_or_default())));
        Ok(())
    }

    fn fail(&self, error: Bound<'_, PyAny>) {
        let py = error.py();
        let error = from_exception(py, PyErr::from_value(error), false).answered();
        py.detach(|| self.0.end(Err(error)));
    }
}

#[pyclass(name = "ModelCall", frozen)]
pub struct PyModelCall(ModelCall);

#[pymethods]
impl PyModelCall {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        callers: Vec<PyRef<'_, PyExchange>>,
        model: String,
        version: String,
        inputs: &Bound<'_, PyDict>,
        outputs: Vec<String>,
        id: String,
        parameters: String,
        takes_parts: bool,
    ) -> PyResult<Self> {
        let callers: Vec<_> = callers.iter().map(|caller| caller.0.clone()).collect();
        let call = Call { model, version, outputs, id, parameters, takes_parts, ..Call::default() };
        let values = to_values(inputs, Passing::Tensors)?;
        Ok(Self(inputs.py().detach(|| ModelCall::start(&callers, call, values))?))
    }

    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        py.detach(|| self.0.next())?.map(|values| to_dict(py, values)).transpose()
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}
