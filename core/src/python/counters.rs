//! What one version of a model has done, for the status and the metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::gateway::duration;
use crate::error::Kind;
use crate::gateway::statistics::{LastError, Statistics};

#[pyclass(name = "Counters", frozen)]
pub struct PyCounters(pub Arc<Mutex<Statistics>>);

#[pymethods]
impl PyCounters {
    fn totals<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (own, fields) = (self.0.lock().clone(), PyDict::new(py));
        let counts = [
            ("successes", own.successes),
            ("rows", own.rows),
            ("success_ns", own.success_ns),
            ("queue_ns", own.queue_ns),
            ("compute_ns", own.compute_ns),
            ("input_ns", own.input_ns),
            ("output_ns", own.output_ns),
            ("failure_ns", own.failure_ns),
        ];
        counts.into_iter().try_for_each(|(name, count)| fields.set_item(name, count))?;
        fields.set_item("latencies", own.latencies)?;
        fields.set_item("steps", own.steps)?;
        fields.set_item(
            "failures",
            own.failures.iter().map(|(code, count)| (code.name(), count)).collect::<HashMap<_, _>>(),
        )?;
        fields.set_item(
            "runs",
            own.runs.iter().map(|(rows, (count, _))| (rows, count)).collect::<HashMap<_, _>>(),
        )?;
        fields.set_item(
            "run_ns",
            own.runs.iter().map(|(rows, (_, ns))| (rows, ns)).collect::<HashMap<_, _>>(),
        )?;
        fields.set_item("last_request", own.last_request.map_or(0.0, since_1970))?;
        Ok(fields)
    }

    fn lately(&self, seconds: f64) -> [u64; 3] {
        self.0.lock().lately(duration(seconds))
    }

    fn last_error(&self) -> Option<(f64, &'static str, String, bool, bool)> {
        let LastError { time, error, was_admitted } = self.0.lock().last_error.clone()?;
        let is_passed_on = matches!(error.kind, Kind::Answered | Kind::Transient);
        Some((since_1970(time), error.code.name(), error.text, was_admitted, is_passed_on))
    }
}

fn since_1970(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
