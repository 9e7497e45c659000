//! A gRPC connection to a worker.

use std::sync::Arc;

use bytes::Bytes;
use h2::client::SendRequest;
use http::{HeaderMap, HeaderValue};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::error::{Code, Error, Kind, Result};
use crate::server::grpc::{self, Incoming, Outgoing};
use crate::server::listener::Socket;
use crate::tasks::{self, Task};

const SERVICE: &str = "dinfer.v1.WorkloadService";
/// What a worker's certificate must name. Ray chooses its address, so no certificate could name that.
const WORKER_NAME: &str = "dinfer-worker";

#[derive(Clone)]
pub struct Credentials {
    pub token: String,
    pub tls: Option<Arc<ClientConfig>>,
}

/// Dropping it ends the connection and its calls.
pub struct Client {
    address: String,
    sender: SendRequest<Bytes>,
    authorization: HeaderValue,
    connection: Task<()>,
}

impl Client {
    pub async fn connect(address: &str, credentials: &Credentials) -> Result<Self> {
        let tcp = TcpStream::connect(address).await.map_err(|error| unreachable(address, error))?;
        let _ = tcp.set_nodelay(true);
        let socket: Box<dyn Socket> = match &credentials.tls {
            None => Box::new(tcp),
            Some(config) => {
                let name = ServerName::try_from(WORKER_NAME).expect("it is a DNS name");
                Box::new(TlsConnector::from(config.clone()).connect(name, tcp).await.map_err(|error| {
                    let hint = "do both ends use it, and trust each other?";
                    Error::unavailable(format!("TLS with {address} failed ({error}); {hint}"))
                })?)
            }
        };
        let mut builder = h2::client::Builder::new();
        builder
            .initial_window_size(grpc::STREAM_WINDOW)
            .initial_connection_window_size(grpc::CONNECTION_WINDOW);
        builder
            .max_frame_size(grpc::FRAME_BYTES)
            .max_send_buffer_size(grpc::SEND_BUFFER_BYTES)
            .enable_push(false);
        let (sender, mut connection) =
            builder.handshake(socket).await.map_err(|error| unreachable(address, error))?;
        let pings = connection.ping_pong();
        let connection = tasks::spawn(async move {
            tokio::select! {
                biased;
                _ = connection => {}
                () = grpc::keep_alive(pings) => {}
            }
        });
        let bearer = HeaderValue::from_str(&format!("Bearer {}", credentials.token));
        let authorization = bearer.map_err(|_| Error::input("A token is one line of printable ASCII."))?;
        Ok(Self { address: address.into(), sender, authorization, connection })
    }

    pub fn is_open(&self) -> bool {
        !self.connection.is_finished()
    }

    pub fn close(&self) {
        self.connection.abort();
    }

    pub async fn call(&self, method: &str, request: Bytes) -> Result<Bytes> {
        let (mut incoming, _outgoing) = self.open(method, request, true).await?;
        let answer = incoming.message().await.map_err(|error| unreachable(&self.address, error))?;
        if let Some(trailers) = incoming.trailers().await {
            check_status(&trailers)?;
        }
        answer.map(|message| message.data).ok_or_else(|| unreachable(&self.address, "it gave no answer"))
    }

    /// Sends the call's first message, and waits for the headers of its answer.
    pub async fn open(&self, method: &str, first: Bytes, is_last: bool) -> Result<(Incoming, Outgoing)> {
        let request = http::Request::post(format!("http://{WORKER_NAME}/{SERVICE}/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("authorization", &self.authorization)
            .body(())
            .map_err(|error| Error::internal(error.to_string()))?;
        let failed = |error| unreachable(&self.address, error);
        let (response, stream) = self
            .sender
            .clone()
            .ready()
            .await
            .map_err(failed)?
            .send_request(request, false)
            .map_err(failed)?;
        let mut outgoing = Outgoing::of_client(stream);
        outgoing.send(vec![first], None).await.map_err(|error| unreachable(&self.address, error))?;
        if is_last {
            outgoing.half_close();
        }
        let (head, body) = response.await.map_err(failed)?.into_parts();
        check_status(&head.headers)?;
        Ok((Incoming::of_client(body), outgoing))
    }
}

fn check_status(headers: &HeaderMap) -> Result<()> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(code) = text("grpc-status").and_then(|code| code.parse().ok()).filter(|code| *code != 0) else {
        return Ok(());
    };
    let sentence =
        percent_encoding::percent_decode_str(text("grpc-message").unwrap_or_default()).decode_utf8_lossy();
    let kind = if headers.contains_key(grpc::TRANSIENT.0) { Kind::Transient } else { Kind::Plain };
    Err(Error::new(Code::from_number(code), sentence).of_kind(kind))
}

fn unreachable(address: &str, cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    Error::unavailable(format!(
        "Cannot reach {address} ({}); is it running there?",
        cause.trim_end_matches('.')
    ))
}
