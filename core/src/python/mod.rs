//! The module `dinfer._core`. `dinfer/_core.pyi` describes it.
//!
//! The threads that serve sockets never take the GIL. What they have for Python goes through [`callbacks`].

mod arrays;
mod callbacks;
mod counters;
mod errors;
mod execution;
mod gateway;
mod handlers;
mod host;
mod mesh;
mod program;
mod server;

use pyo3::prelude::*;

use crate::gateway::statistics::LATENCY_BOUNDS_NS;
use crate::transport::shared_memory::Root;

#[pyfunction]
fn start_threads(count: usize) {
    crate::tasks::start(count);
}

#[pyfunction]
fn remove_abandoned_memory() {
    Root::from_environment().remove_abandoned();
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::log::set_sink(|text| {
        callbacks::soon(move |py| {
            let logger = py.import("logging")?.call_method1("getLogger", ("dinfer.core",))?;
            logger.call_method1("warning", ("%s", text)).map(drop)
        });
    });
    module.add("LATENCY_BOUNDS_NS", LATENCY_BOUNDS_NS)?;
    module.add_function(wrap_pyfunction!(start_threads, module)?)?;
    module.add_function(wrap_pyfunction!(remove_abandoned_memory, module)?)?;
    module.add_class::<execution::PyLinks>()?;
    module.add_class::<execution::PyPlan>()?;
    module.add_class::<execution::PyExecutor>()?;
    module.add_class::<host::PyHost>()?;
    module.add_class::<program::PyExchange>()?;
    module.add_class::<program::PyProgramThread>()?;
    module.add_class::<program::PyModelCall>()?;
    module.add_class::<mesh::PyMesh>()?;
    module.add_class::<server::PyServer>()?;
    module.add_class::<handlers::PyCall>()?;
    module.add_class::<handlers::PyHttpCall>()?;
    module.add_class::<gateway::PyGateway>()?;
    module.add_class::<counters::PyCounters>()?;
    module.add_class::<gateway::PyModel>()
}
