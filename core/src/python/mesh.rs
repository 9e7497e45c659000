//! A process's links to workers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use pyo3::prelude::*;

use super::arrays::Passing;
use super::callbacks::promise;
use super::execution::PyLinks;
use super::host::PyHost;
use super::server::tls_files;
use crate::transport::handles::WAYS;
use crate::transport::mesh::{Credentials, Mesh};
use crate::transport::shared_memory::Root;

#[pyclass(name = "Mesh", frozen)]
pub struct PyMesh(pub Arc<Mesh>);

#[pymethods]
impl PyMesh {
    #[new]
    fn new(token: String, tls: &Bound<'_, PyAny>) -> PyResult<Self> {
        let tls = tls_files(tls)?.map(|files| files.client()).transpose()?;
        Ok(Self(Mesh::new(Credentials { token, tls }, Root::from_environment())))
    }

    #[getter]
    fn id(&self) -> &str {
        &self.0.id
    }

    #[getter]
    fn links(&self) -> PyLinks {
        PyLinks { links: self.0.links.clone(), passing: Passing::Tensors }
    }

    #[getter]
    fn live_handles(&self) -> usize {
        self.0.store.live()
    }

    #[getter]
    fn handles_sent(&self) -> HashMap<&str, u64> {
        let counts = self.0.store.sent.iter().map(|count| count.load(Relaxed));
        WAYS.into_iter().zip(counts).filter(|(_, count)| *count > 0).collect()
    }

    #[pyo3(signature = (host=None))]
    fn start(&self, host: Option<&PyHost>) -> PyResult<()> {
        Ok(self.0.start(host.map(|own| &own.host.threads))?)
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        address: String,
        method: String,
        request: Vec<u8>,
        seconds: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (mesh, patience) = (self.0.clone(), Duration::from_secs_f64(seconds));
        promise(py, async move {
            mesh.call(&address, &method, Bytes::from(request), patience).await.map(Vec::from)
        })
    }

    fn dial<'py>(&self, py: Python<'py>, address: String) -> PyResult<Bound<'py, PyAny>> {
        let mesh = self.0.clone();
        promise(py, async move { mesh.dial(&address).await })
    }

    fn forget<'py>(&self, py: Python<'py>, address: String) -> PyResult<Bound<'py, PyAny>> {
        let mesh = self.0.clone();
        promise(py, async move {
            mesh.forget(&address).await;
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| crate::tasks::runtime().block_on(self.0.close()));
    }
}
