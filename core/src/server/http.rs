//! An HTTP port: its routes, tokens and limits, and errors as statuses.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use http::header::{self, HeaderMap, HeaderValue};
use http::request::Parts;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::timeout;

use super::LINGER;
use super::budget::{Budget, Charge, Gathered};
use super::compression::{Coding, Unpacking};
use super::listener::{Server, Socket, once_overdue};
use crate::error::{Code, Error, Kind, Result};
use crate::tasks;
use crate::wording::brief;

const MAX_BUFFER_BYTES: usize = 256 << 10;
const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Route {
    /// With "*" it takes any. GET brings HEAD with it.
    pub method: String,
    /// A part in braces takes any text. A last part "*" takes all that follow.
    pub path: String,
    /// What the tokens know it as.
    pub call: String,
}

pub struct Request {
    /// The place of its route, and the parts of the path that stand for that route's braces.
    pub route: usize,
    pub arguments: Vec<String>,
    pub head: Parts,
    pub budget: Arc<Budget>,
    body: Unread,
    pub(super) server: Arc<Server>,
}

/// What is left of a body is still taken when it is dropped, since most clients read no answer until all is sent.
struct Unread(Option<Incoming>);

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|body| !body.is_end_stream()) {
            tasks::detach(async move {
                let _ = timeout(LINGER, async { while let Some(Ok(_)) = body.frame().await {} }).await;
            });
        }
    }
}

#[derive(Default)]
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<Bytes>,
    /// What follows the body as it comes. It is dropped if the client hangs up.
    pub rest: Option<BoxStream<'static, Bytes>>,
}

pub trait Service: Send + Sync + 'static {
    fn routes(&self) -> &[Route];

    /// The future is dropped if the client hangs up.
    fn call(&self, request: Request) -> impl Future<Output = Result<Response>> + Send;
}

pub async fn serve<S: Service>(server: Arc<Server>, service: Arc<S>, socket: Box<dyn Socket>) {
    let (shared, budget, end) = (server.clone(), server.budgets.open(), server.end_of_age());
    let handler = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let is_openai = request.uri().path().starts_with("/v1/");
        let (server, service, budget) = (shared.clone(), service.clone(), budget.clone());
        async move {
            let outcome = tokio::select! {
                biased;
                outcome = AssertUnwindSafe(answer(server.clone(), service, budget.clone(), request)).catch_unwind() => {
                    outcome.unwrap_or_else(|panic| Err(Error::from_panic(panic)))
                }
                error = once_overdue(&server.overdue) => Err(error),
            };
            let mut response = outcome.unwrap_or_else(|error| failure(error, is_openai));
            // Only an answer can say so. A connection that was closed while idle might cross a request.
            let is_aged = end.is_some_and(|end| Instant::now() > end) && !budget.has_had_sequence();
            if is_aged || server.leaving.is_cancelled() {
                response.headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(finished(response))
        }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(server.patience);
    builder.max_buf_size(MAX_BUFFER_BYTES).max_header_size(MAX_HEAD_BYTES).title_case_headers(true);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), handler));
    if server.stopping.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

async fn answer<S: Service>(
    server: Arc<Server>,
    service: Arc<S>,
    budget: Arc<Budget>,
    request: http::Request<Incoming>,
) -> Result<Response> {
    let (head, body) = request.map(|body| Unread(Some(body))).into_parts();
    let routes = service.routes();
    let found = routes.iter().enumerate().find_map(|(place, route)| Some((place, route.arguments(&head)?)));
    server
        .access
        .check(found.as_ref().map_or("", |(place, _)| &routes[*place].call), &authorization(&head))?;
    check_origin(&head.headers)?;
    let Some((route, arguments)) = found else {
        let path: String = head.uri.to_string().chars().take(200).collect();
        return Err(Error::new(Code::NotFound, format!("There is no route {} {path}.", head.method)));
    };
    let mut response =
        service.call(Request { route, arguments, head, budget: budget.clone(), body, server }).await?;
    let charge = budget.for_answer(response.body.iter().map(Bytes::len).sum())?;
    if let Some(last) = response.body.pop() {
        response.body.push(charge.attach(last));
    }
    Ok(response)
}

impl Route {
    fn arguments(&self, head: &Parts) -> Option<Vec<String>> {
        let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
        let mut given = (self.method == "*" || self.method == method).then(|| head.uri.path().split('/'))?;
        let mut arguments = Vec::new();
        for expected in self.path.split('/') {
            match given.next()? {
                _ if expected == "*" => return Some(arguments),
                part if expected.starts_with('{') && !part.is_empty() => {
                    arguments
                        .push(percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned());
                }
                part if part == expected => {}
                _ => return None,
            }
        }
        given.next().is_none().then_some(arguments)
    }
}

impl Request {
    /// Memory is taken only for what has really come. The limit is on the body once it is decompressed.
    pub async fn read(&mut self, limit: usize, content: &str) -> Result<(Bytes, Charge)> {
        let too_large = || {
            Error::too_large(format!("The body is over this server's limit of {limit} bytes for {content}."))
        };
        let damaged = || Error::input("The body is cut short, or is not encoded as its headers say.");
        let body = self.body.0.as_mut().ok_or_else(damaged)?;
        let stated = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let (mut gathered, mut charge) = (Gathered::default(), self.budget.for_request());
        loop {
            if stated.max(gathered.len()) > limit {
                return Err(too_large());
            }
            let late = |_| Error::deadline("The rest of the request did not come.");
            let Some(frame) = timeout(self.server.patience, body.frame()).await.map_err(late)? else {
                break;
            };
            let piece = frame.map_err(|_| damaged())?.into_data().unwrap_or_default();
            charge.grow(piece.len())?;
            gathered.push(piece, stated);
        }
        let name =
            self.head.headers.get(header::CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase());
        let Some(coding) = name.and_then(|name| Coding::from_name(&name)) else {
            return Ok((gathered.finish(), charge));
        };
        match tokio::task::block_in_place(|| coding.unpack(&gathered.finish(), limit, Some(&mut charge))) {
            Ok(plain) => Ok((plain, charge)),
            Err(Unpacking::Damaged) => Err(damaged()),
            Err(Unpacking::TooLarge(_)) => Err(too_large()),
            Err(Unpacking::Refused(error)) => Err(error),
        }
    }
}

/// A browser can only send a password. It then does so unasked, so that counts only for reading.
fn authorization(head: &Parts) -> Vec<u8> {
    let given = head.headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let basic = given.strip_prefix(b"Basic ").filter(|_| matches!(head.method, Method::GET | Method::HEAD));
    let Some(pair) = basic.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()) else {
        return given.into();
    };
    [b"Bearer ", pair.splitn(2, |byte| *byte == b':').nth(1).unwrap_or_default()].concat()
}

/// Or any web page that its user opens could post to a server on their own machine.
fn check_origin(headers: &HeaderMap) -> Result<()> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    let site = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    if site.zip(headers.get(header::HOST)).is_some_and(|((_, site), host)| site == host) {
        return Ok(());
    }
    Err(Error::new(Code::PermissionDenied, "This server takes no requests from the pages of other sites."))
}

impl Response {
    pub fn json(body: impl Into<Bytes>) -> Self {
        let mut response = Self { body: vec![body.into()], ..Self::default() };
        response.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

pub fn error_json(error: &Error) -> Bytes {
    serde_json::json!({"error": brief(&error.text)}).to_string().into()
}

/// As OpenAI's clients read it.
pub fn openai_error_json(error: &Error) -> Bytes {
    let kind = if status_of(error).is_client_error() { "invalid_request_error" } else { "server_error" };
    let code = error.code.name().to_lowercase();
    let fields =
        serde_json::json!({"message": brief(&error.text), "type": kind, "param": null, "code": code});
    serde_json::json!({"error": fields}).to_string().into()
}

fn status_of(error: &Error) -> StatusCode {
    match error.code {
        _ if error.kind == Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::InvalidArgument
        | Code::FailedPrecondition
        | Code::AlreadyExists
        | Code::Unknown
        | Code::Cancelled => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn failure(error: Error, is_openai: bool) -> Response {
    let mut response = Response::json(if is_openai { openai_error_json(&error) } else { error_json(&error) });
    response.status = status_of(&error);
    if error.code == Code::Unauthenticated {
        for challenge in ["Bearer realm=\"dinfer\"", "Basic realm=\"dinfer\""] {
            response.headers.append(header::WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
        }
    }
    response
}

struct Frames {
    ready: std::vec::IntoIter<Bytes>,
    rest: Option<BoxStream<'static, Bytes>>,
}

impl Body for Frames {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        let next = match (self.ready.next(), &mut self.rest) {
            (None, Some(rest)) => rest.poll_next_unpin(context),
            (part, _) => Poll::Ready(part),
        };
        next.map(|part| part.map(|part| Ok(Frame::data(part))))
    }
}

fn finished(Response { status, mut headers, body, rest }: Response) -> http::Response<Frames> {
    if rest.is_none() {
        headers.insert(header::CONTENT_LENGTH, body.iter().map(Bytes::len).sum::<usize>().into());
    }
    let mut response = http::Response::new(Frames { ready: body.into_iter(), rest });
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}
