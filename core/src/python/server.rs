//! The ports of a gateway or a worker. Each call goes to the core if it is an inference's, and else to Python.

use std::net::TcpListener;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pyo3::prelude::*;

use super::callbacks::promise;
use super::gateway::PyGateway;
use super::handlers::Handlers;
use super::mesh::PyMesh;
use crate::error::{Error, Result};
use crate::gateway::generate::{generate, generate_stream};
use crate::gateway::grpc::{INFER, STREAM_INFER, infer, stream_infer};
use crate::gateway::inference::Gateway;
use crate::gateway::{openai, rest};
use crate::server::access::{Access, is_health_check};
use crate::server::listener::Server;
use crate::server::tls::Files;
use crate::server::{grpc, http};
use crate::tasks;
use crate::transport::mesh::Mesh;

const WORKLOAD_SERVICE: &str = "/dinfer.v1.WorkloadService/";
const HEALTH_WATCH: &str = "/grpc.health.v1.Health/Watch";
/// For a watch to be sent NOT_SERVING before it is ended.
const LAST_STATUS: Duration = Duration::from_millis(200);

/// From a `dinfer.Tls`, or None.
pub fn tls_files(tls: &Bound<'_, PyAny>) -> PyResult<Option<Files>> {
    if tls.is_none() {
        return Ok(None);
    }
    Ok(Some(Files {
        cert: tls.getattr("cert")?.extract()?,
        key: tls.getattr("key")?.extract()?,
        ca: tls.getattr("ca")?.extract()?,
    }))
}

#[allow(unsafe_code)]
fn duplicate(socket: RawFd) -> std::io::Result<TcpListener> {
    // SAFETY: Python keeps the socket open during its call.
    Ok(unsafe { BorrowedFd::borrow_raw(socket) }.try_clone_to_owned()?.into())
}

struct GatewayCalls {
    gateway: Option<Arc<Gateway>>,
    server: Arc<Server>,
    handlers: Handlers,
    /// These need no token, so they must not take the places of other calls.
    health_checks: Handlers,
}

impl grpc::Service for GatewayCalls {
    const PINGS: bool = false;

    async fn call(&self, call: &mut grpc::Call) -> Result<()> {
        match (call.head.uri.path(), &self.gateway) {
            (INFER, Some(gateway)) => infer(gateway, call).await,
            (STREAM_INFER, Some(gateway)) => {
                Box::pin(stream_infer(gateway, call, &self.server.stopping)).await
            }
            (HEALTH_WATCH, _) => Box::pin(self.watch_health(call)).await,
            (method, _) if is_health_check(method) => Box::pin(self.health_checks.grpc(call)).await,
            _ => Box::pin(self.handlers.grpc(call)).await,
        }
    }
}

impl GatewayCalls {
    /// Its client would never end it, and so would keep the server waiting.
    async fn watch_health(&self, call: &mut grpc::Call) -> Result<()> {
        tokio::select! {
            outcome = self.health_checks.grpc(call) => outcome,
            () = self.server.leaving.cancelled().then(|()| tasks::sleep(LAST_STATUS)) => {
                Err(Error::unavailable("The server is stopping."))
            }
        }
    }
}

struct WorkerCalls {
    mesh: Arc<Mesh>,
    handlers: Handlers,
}

impl grpc::Service for WorkerCalls {
    const PINGS: bool = true;

    fn has_service_of(&self, method: &str) -> bool {
        method.starts_with(WORKLOAD_SERVICE)
    }

    async fn call(&self, call: &mut grpc::Call) -> Result<()> {
        match call.head.uri.path().strip_prefix(WORKLOAD_SERVICE) {
            Some("Execute") => self.mesh.accept(&mut call.incoming, &mut call.outgoing).await,
            Some("Fetch") => self.mesh.serve_fetch(&mut call.incoming, &mut call.outgoing).await,
            _ => self.handlers.grpc(call).await,
        }
    }
}

struct HttpCalls {
    routes: Vec<http::Route>,
    gateway: Arc<Gateway>,
    max_body_bytes: usize,
    handlers: Handlers,
}

impl http::Service for HttpCalls {
    fn routes(&self) -> &[http::Route] {
        &self.routes
    }

    async fn call(&self, request: http::Request) -> Result<http::Response> {
        match &*self.routes[request.route].call {
            "ModelInfer" => rest::infer(&self.gateway, request, self.max_body_bytes).await,
            "Generate" => generate(&self.gateway, request, self.max_body_bytes).await,
            "GenerateStream" => generate_stream(&self.gateway, request, self.max_body_bytes).await,
            "ChatCompletion" => openai::complete(&self.gateway, request, self.max_body_bytes, "chat").await,
            "Completion" => openai::complete(&self.gateway, request, self.max_body_bytes, "text").await,
            _ => self.handlers.http(request).await,
        }
    }
}

#[pyclass(name = "Server", frozen)]
pub struct PyServer(Arc<Server>);

#[pymethods]
impl PyServer {
    #[new]
    fn new(
        token: Option<String>,
        control_token: Option<String>,
        max_message_bytes: usize,
        patience: f64,
    ) -> Self {
        Self(Server::new(
            Access { token, control_token },
            max_message_bytes,
            Duration::from_secs_f64(patience),
        ))
    }

    fn serve_clients(
        &self,
        socket: RawFd,
        tls: &Bound<'_, PyAny>,
        on_call: Py<PyAny>,
        gateway: Option<&PyGateway>,
    ) -> PyResult<()> {
        let (gateway, server) = (gateway.map(|own| own.gateway.clone()), self.0.clone());
        let health_checks = Handlers::new(on_call.clone_ref(tls.py()));
        self.serve_grpc(
            socket,
            tls,
            GatewayCalls { gateway, server, handlers: Handlers::new(on_call), health_checks },
        )
    }

    fn serve_peers(
        &self,
        socket: RawFd,
        tls: &Bound<'_, PyAny>,
        on_call: Py<PyAny>,
        mesh: &PyMesh,
    ) -> PyResult<()> {
        self.serve_grpc(socket, tls, WorkerCalls { mesh: mesh.0.clone(), handlers: Handlers::new(on_call) })
    }

    fn serve_http(
        &self,
        socket: RawFd,
        tls: &Bound<'_, PyAny>,
        on_call: Py<PyAny>,
        gateway: &PyGateway,
        routes: Vec<(String, String, String)>,
    ) -> PyResult<()> {
        let service = Arc::new(HttpCalls {
            routes: routes
                .into_iter()
                .map(|(method, path, call)| http::Route { method, path, call })
                .collect(),
            gateway: gateway.gateway.clone(),
            max_body_bytes: self.0.max_message_bytes,
            handlers: Handlers::new(on_call),
        });
        let (server, tls) =
            (self.0.clone(), tls_files(tls)?.map(|files| files.server("http/1.1")).transpose()?);
        Ok(self.0.listen(duplicate(socket)?, tls, move |socket| {
            http::serve(server.clone(), service.clone(), socket)
        })?)
    }

    fn limit_age(&self, seconds: f64) {
        let _ = self.0.max_age.set(Duration::from_secs_f64(seconds));
    }

    fn set_accepting(&self, is_accepting: bool) {
        self.0.is_accepting.send_replace(is_accepting);
    }

    fn leave<'py>(&self, py: Python<'py>, grace: f64) -> PyResult<Bound<'py, PyAny>> {
        let server = self.0.clone();
        promise(py, async move {
            server.leave(Duration::from_secs_f64(grace)).await;
            Ok(())
        })
    }

    fn stop<'py>(&self, py: Python<'py>, grace: f64) -> PyResult<Bound<'py, PyAny>> {
        let server = self.0.clone();
        promise(py, async move {
            server.stop(Duration::from_secs_f64(grace)).await;
            Ok(())
        })
    }
}

impl PyServer {
    fn serve_grpc(&self, socket: RawFd, tls: &Bound<'_, PyAny>, service: impl grpc::Service) -> PyResult<()> {
        let (server, service) = (self.0.clone(), Arc::new(service));
        let tls = tls_files(tls)?.map(|files| files.server("h2")).transpose()?;
        Ok(self.0.listen(duplicate(socket)?, tls, move |socket| {
            grpc::serve(server.clone(), service.clone(), socket)
        })?)
    }
}
