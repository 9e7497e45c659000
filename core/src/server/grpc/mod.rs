//! gRPC over the `h2` crate.

mod frames;
mod streams;

use std::future::{pending, poll_fn};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server::{Connection, SendResponse};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use tokio::time::timeout;

pub use self::frames::FrameFilter;
pub use self::streams::{Incoming, Outgoing, Received};
use super::access::is_health_check;
use super::budget::{Budget, Charge};
use super::listener::{HOLD, Server, Socket, once_overdue};
use crate::error::{Code, Error, Result};
use crate::tasks;

// The crate's own are small for tensors.
pub const STREAM_WINDOW: u32 = 2 << 20;
pub const CONNECTION_WINDOW: u32 = 16 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;
pub const SEND_BUFFER_BYTES: usize = 1 << 20;
/// The trailer of an error that a backend has called transient.
pub const TRANSIENT: (&str, &str) = ("dinfer-error-kind", "transient");

/// `h2` ends a connection whose unread frames lack this much of 256 bytes each. They wait there only while their
/// call's thread is busy, but a stream's whole window of the smallest requests may come in that time.
const SMALL_FRAME_BUDGET: usize = 32 << 20;
/// About what a call's task and its stream in `h2` take.
const CALL_BYTES: usize = 8 << 10;
/// All that services are given of a call's metadata.
const KEPT_METADATA: [&str; 2] = ["traceparent", "tracestate"];
const MAX_CALLS: u32 = 16_384;
const MAX_METADATA_BYTES: usize = 32 << 10;
/// Or clients with no token could use up the budget for requests, with a few small messages that swell.
const MAX_HEALTH_CHECK_BYTES: usize = 64 << 10;
/// Some clients write "never" as 99999999H, which 64 bits of nanoseconds do not hold.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 30);
const PING_PERIOD: Duration = Duration::from_secs(1);
const PING_PATIENCE: Duration = Duration::from_millis(2500);
/// How long a client that has been sent GOAWAY has to close a connection with no calls, once the server stops.
const GOODBYE: Duration = Duration::from_secs(1);
/// With no large request for this long, a connection is taken to be without them.
const PAUSE: Duration = Duration::from_secs(1);
/// gRPC's clients keep 256 KiB of a call, with its metadata, to send it again.
const REPEATED_BYTES: usize = (256 << 10) - MAX_METADATA_BYTES;

pub struct Call {
    pub head: Parts,
    pub deadline: Option<Instant>,
    pub budget: Arc<Budget>,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

pub trait Service: Send + Sync + 'static {
    /// Whether its peers are dinfer's own, which must be noticed within seconds if they freeze or are cut off.
    const PINGS: bool;

    /// A call of another service needs no token to be told that it is absent.
    fn has_service_of(&self, _method: &str) -> bool {
        true
    }

    /// The future is dropped when the deadline passes. It must itself end if its client cancels.
    fn call(&self, call: &mut Call) -> impl Future<Output = Result<()>> + Send;
}

async fn greet(
    server: &Server,
    socket: Box<dyn Socket>,
    pings: bool,
) -> Option<Connection<impl Socket + use<>, Bytes>> {
    let mut builder = h2::server::Builder::new();
    builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    builder.max_frame_size(FRAME_BYTES).max_send_buffer_size(SEND_BUFFER_BYTES);
    builder.max_concurrent_streams(MAX_CALLS).max_header_list_size(2 * MAX_METADATA_BYTES as u32);
    // Clients with short deadlines reach the crate's limits on resets honestly.
    builder.max_pending_accept_reset_streams(MAX_CALLS as usize).max_local_error_reset_streams(None);
    builder.max_concurrent_reset_streams(MAX_CALLS as usize).data_frame_budget(SMALL_FRAME_BUDGET);
    let mut filter = FrameFilter::new(socket, server.patience);
    filter.hides_pongs = !pings;
    let handshake = builder.handshake(filter);
    server.stopping.run_until_cancelled(timeout(server.patience, handshake)).await?.ok()?.ok()
}

/// An idle connection keeps this future, so what is needed only at times is boxed.
pub async fn serve<S: Service>(server: Arc<Server>, service: Arc<S>, socket: Box<dyn Socket>) {
    let mut greeted = Box::pin(greet(&server, socket, S::PINGS)).await;
    let Some(connection) = &mut greeted else { return };

    let budget = server.budgets.open();
    let mut alive = if S::PINGS { keep_alive(connection.ping_pong()).boxed() } else { pending().boxed() };
    let mut is_due = server.leaving.run_until_cancelled(once_aged(&server, &budget)).boxed();
    let mut goodbye = pending().boxed();
    loop {
        tokio::select! {
            biased;
            accepted = connection.accept() => {
                let Some(Ok((request, respond))) = accepted else { return };
                tokio::spawn(answer(server.clone(), service.clone(), budget.clone(), request, respond));
            }
            () = &mut alive => return,
            _ = &mut is_due => {
                // This GOAWAY refuses no call, and limits none. Clients close the connection after their last.
                connection.graceful_shutdown();
                is_due = pending().boxed();
                let patience = server.stopping.run_until_cancelled(tasks::sleep(server.patience));
                goodbye = patience.then(|_| tasks::sleep(GOODBYE)).boxed();
            }
            () = &mut goodbye => {
                if !connection.has_streams() {
                    // This GOAWAY names the last call that was taken, so the client knows that it may repeat any other.
                    connection.abrupt_shutdown(Reason::NO_ERROR);
                    let _ = Box::pin(timeout(GOODBYE, poll_fn(|context| connection.poll_closed(context)))).await;
                    return;
                }
                goodbye = tasks::sleep(GOODBYE).boxed();
            }
        }
    }
}

/// A call that begins as GOAWAY arrives fails unless its client can repeat it, so large ones need a pause.
async fn once_aged(server: &Server, budget: &Budget) {
    tasks::sleep_until(server.end_of_age()).await;
    while budget.take_large_request() {
        tasks::sleep(PAUSE).await;
    }
    if budget.has_had_sequence() {
        pending().await
    }
}

/// It ends when the peer has stopped answering pings, which the threads of its HTTP/2 stack do by themselves.
pub async fn keep_alive(pings: Option<PingPong>) {
    let Some(mut pings) = pings else { return pending().await };
    loop {
        tasks::sleep(PING_PERIOD).await;
        if !matches!(timeout(PING_PATIENCE, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
            return;
        }
    }
}

async fn answer<S: Service>(
    server: Arc<Server>,
    service: Arc<S>,
    budget: Arc<Budget>,
    request: http::Request<RecvStream>,
    respond: SendResponse<Bytes>,
) {
    let (head, body) = request.into_parts();
    let incoming = Incoming::of_server(body, &head.headers, &server, budget.clone());
    let outgoing = Outgoing::of_server(respond, server.patience);
    let mut call = Call { head, deadline: None, budget, incoming, outgoing };
    let outcome = match admit(&server, &*service, &mut call) {
        Ok(_charge) => {
            let deadline = call.deadline;
            tokio::select! {
                biased;
                outcome = AssertUnwindSafe(service.call(&mut call)).catch_unwind() => {
                    outcome.unwrap_or_else(|panic| Err(Error::from_panic(panic)))
                }
                error = once_overdue(&server.overdue), if !S::PINGS => Err(error),
                () = tasks::sleep_until(deadline) => Err(Error::deadline("Deadline Exceeded")),
            }
        }
        Err(error) => Err(error),
    };
    if call.incoming.was_large && call.deadline.is_none_or(|deadline| deadline > Instant::now() + 3 * HOLD) {
        drop(server.hold.read().await);
    }
    call.outgoing.finish(outcome);
    drop(call.head);
    call.incoming.linger(CALL_BYTES).await;
}

/// Checks a call before any of its messages is read, and gives the charge for what it keeps.
fn admit(server: &Server, service: &impl Service, call: &mut Call) -> Result<Charge> {
    let headers = &call.head.headers;
    let text = |name| headers.get(name).map(|value| value.as_bytes());
    let suffix = text("content-type").and_then(|kind| kind.strip_prefix(b"application/grpc"));
    if call.head.method != Method::POST || !matches!(suffix, Some([] | [b'+' | b';', ..])) {
        // With 200, a client of plain HTTP would take the refusal for a success.
        let is_post = call.head.method == Method::POST;
        call.outgoing.status =
            if is_post { StatusCode::UNSUPPORTED_MEDIA_TYPE } else { StatusCode::METHOD_NOT_ALLOWED };
        return Err(Error::internal("This port takes only gRPC calls."));
    }
    if metadata_bytes(headers) > MAX_METADATA_BYTES {
        return Err(Error::limit(format!("The call's metadata take over {MAX_METADATA_BYTES} bytes.")));
    }
    if let Some(timeout) = text("grpc-timeout") {
        let malformed = || Error::internal("The call's grpc-timeout is malformed.");
        call.deadline = Instant::now().checked_add(parse_timeout(timeout).ok_or_else(malformed)?);
    }
    if !service.has_service_of(call.head.uri.path()) {
        return Err(no_such_method());
    }
    server.access.check(call.head.uri.path(), text("authorization").unwrap_or_default())?;
    if is_health_check(call.head.uri.path()) {
        call.incoming.limit = call.incoming.limit.min(MAX_HEALTH_CHECK_BYTES);
    }
    // These are slices of the connection's buffer, all of which a long call would keep.
    let kept = KEPT_METADATA
        .into_iter()
        .filter_map(|name| copy_of(headers, name).map(|value| (http::HeaderName::from_static(name), value)));
    call.head.headers = kept.collect();
    call.head.uri = Uri::try_from(call.head.uri.path()).map_err(|_| no_such_method())?;
    let mut charge = call.budget.for_request();
    charge.grow(CALL_BYTES + call.head.uri.path().len() + metadata_bytes(&call.head.headers))?;
    Ok(charge)
}

fn copy_of(headers: &HeaderMap, name: &str) -> Option<HeaderValue> {
    HeaderValue::from_bytes(headers.get(name)?.as_bytes()).ok()
}

/// As HTTP/2 counts them.
fn metadata_bytes(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum()
}

pub fn parse_timeout(text: &[u8]) -> Option<Duration> {
    let (unit, digits) =
        text.split_last().filter(|(_, digits)| digits.len() <= 8 && digits.iter().all(u8::is_ascii_digit))?;
    let count: u32 = std::str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some((unit * count).min(LONGEST_TIMEOUT))
}

pub fn no_such_method() -> Error {
    Error::new(Code::Unimplemented, "Method not found!")
}
