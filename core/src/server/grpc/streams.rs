//! The two directions of a gRPC call, as length-prefixed messages.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::time::timeout;

use super::{FRAME_BYTES, REPEATED_BYTES, TRANSIENT, copy_of};
use crate::error::{Code, Error, Kind, Result};
use crate::server::LINGER;
use crate::server::budget::{Budget, Charge, Gathered};
use crate::server::compression::{Coding, Unpacking};
use crate::server::listener::Server;
use crate::wording::{brief, quoted};

const PREFIX_BYTES: usize = 5;
/// A part of up to this size is copied, so that a small message is one frame.
const COPIED_BYTES: usize = 16 << 10;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

pub struct Received {
    pub data: Bytes,
    /// The message counts in its connection's budget for as long as this is kept.
    pub charge: Option<Charge>,
}

pub struct Incoming {
    body: RecvStream,
    unread: Bytes,
    /// It has one if it was read ahead.
    unread_charge: Option<Charge>,
    /// What has been read ahead, which follows `unread`. Its sender has not yet been given the window back.
    ahead: Vec<u8>,
    ahead_charge: Option<Charge>,
    pub(super) limit: usize,
    /// Whether its only message was more than its client could send again.
    pub(super) was_large: bool,
    patience: Duration,
    encoding: Option<HeaderValue>,
    budget: Option<Arc<Budget>>,
}

impl Incoming {
    pub fn of_client(body: RecvStream) -> Self {
        Self {
            body,
            unread: Bytes::new(),
            unread_charge: None,
            ahead: Vec::new(),
            ahead_charge: None,
            limit: u32::MAX as usize,
            was_large: false,
            patience: Duration::MAX,
            encoding: None,
            budget: None,
        }
    }

    pub(super) fn of_server(
        body: RecvStream,
        headers: &HeaderMap,
        server: &Server,
        budget: Arc<Budget>,
    ) -> Self {
        let (encoding, budget) = (copy_of(headers, "grpc-encoding"), Some(budget));
        Self {
            limit: server.max_message_bytes,
            patience: server.patience,
            encoding,
            budget,
            ..Self::of_client(body)
        }
    }

    /// The next one, or None at the end. A stream may be idle between two, but not stand still within one.
    pub async fn message(&mut self) -> Result<Option<Received>> {
        if !self.fill().await? {
            return Ok(None);
        }
        let mut charge = self.budget.as_ref().map(Budget::for_request);
        let mut prefix = self.take(PREFIX_BYTES, &mut charge).await?;
        let (flag, length) = (prefix.get_u8(), prefix.get_u32() as usize);
        drop(prefix); // it would keep the connection's buffer while the message is late
        if flag > 1 {
            return Err(Error::internal("The stream does not hold gRPC messages."));
        }
        if length > self.limit {
            return Err(self.too_large(length));
        }
        let data = self.take(length, &mut charge).await?;
        let data = if flag == 1 { self.unpack(&data, charge.as_mut())? } else { data };
        Ok(Some(Received { data, charge }))
    }

    /// For a call that takes exactly one.
    pub async fn only_message(&mut self) -> Result<Received> {
        let not_one = || Error::new(Code::Unimplemented, "This call takes exactly one message.");
        self.fill_soon().await?;
        let mut message = self.message().await?.ok_or_else(not_one)?;
        if message.data.len() < FRAME_BYTES as usize
            && !self.body.is_end_stream()
            && self.fill().now_or_never().is_none()
        {
            message.data = Bytes::copy_from_slice(&message.data); // it would keep the connection's buffer meanwhile
        }
        self.was_large = message.data.len() > REPEATED_BYTES;
        if let Some(budget) = self.budget.as_ref().filter(|_| self.was_large) {
            budget.note_large_request();
        }
        if self.fill_soon().await? { Err(not_one()) } else { Ok(message) }
    }

    pub async fn trailers(&mut self) -> Option<HeaderMap> {
        self.body.trailers().await.ok()?
    }

    /// A call that may get more messages must wait through this. Frames that were left with `h2` would count in no
    /// budget, and a small one takes many times its size there.
    pub async fn reading_ahead<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            failed = self.read_ahead() => failed,
        }
    }

    /// Throws away all that still comes.
    pub async fn discard(&mut self) {
        self.let_go();
        while let Ok(true) = self.fill().await {
            self.let_go();
        }
    }

    /// Discards for a while, if the budget has room for the call.
    pub(super) async fn linger(mut self, call_bytes: usize) {
        if !self.body.is_end_stream()
            && let Some(mut charge) = self.budget.as_ref().map(Budget::for_request)
            && charge.grow(call_bytes).is_ok()
        {
            let _ = timeout(LINGER, self.discard()).await;
        }
    }

    /// It ends only if the budget is spent. Whoever reads next is told if the stream has been reset.
    async fn read_ahead<T>(&mut self) -> Result<T> {
        let Some(budget) = self.budget.clone() else { return pending().await };
        if !self.unread.is_empty() && self.unread_charge.is_none() {
            self.unread_charge.insert(budget.for_request()).grow(self.unread.len())?;
            self.unread = Bytes::copy_from_slice(&self.unread);
        }
        while let Some(Ok(piece)) = self.next_frame().await {
            self.ahead.extend_from_slice(&piece);
            self.ahead_charge.get_or_insert_with(|| budget.for_request()).grow(piece.len())?;
        }
        pending().await
    }

    async fn next_frame(&mut self) -> Option<Result<Bytes>> {
        let frame = self.body.data().await;
        if frame.is_none() && self.budget.is_some() {
            self.trailers().await; // a client's mean nothing, and must not be kept
        }
        Some(frame?.map_err(ended))
    }

    /// An idle stream must not keep the buffer that it has read to the end.
    fn let_go(&mut self) {
        (self.unread, self.unread_charge) = (Bytes::new(), None);
    }

    /// False if the stream has ended and nothing is unread.
    async fn fill(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            if self.ahead.is_empty() {
                let Some(piece) = self.next_frame().await else { return Ok(false) };
                self.unread = piece?;
            } else {
                self.unread = std::mem::take(&mut self.ahead).into();
                self.unread_charge = self.ahead_charge.take();
            }
            let _ = self.body.flow_control().release_capacity(self.unread.len());
        }
        Ok(true)
    }

    async fn fill_soon(&mut self) -> Result<bool> {
        if !self.unread.is_empty() || (self.ahead.is_empty() && self.body.is_end_stream()) {
            return Ok(!self.unread.is_empty());
        }
        let late = |_| Error::deadline("The rest of the request did not come.");
        timeout(self.patience, self.fill()).await.map_err(late)?
    }

    async fn take(&mut self, length: usize, charge: &mut Option<Charge>) -> Result<Bytes> {
        let mut gathered = Gathered::default();
        while gathered.len() < length {
            if !self.fill_soon().await? {
                return Err(Error::internal("The request ends within a message."));
            }
            let piece = self.unread.split_to(self.unread.len().min(length - gathered.len()));
            charge.iter_mut().try_for_each(|charge| charge.grow(piece.len()))?;
            gathered.push(piece, length);
            if self.unread.is_empty() {
                self.let_go();
            }
        }
        Ok(gathered.finish())
    }

    fn unpack(&self, data: &[u8], charge: Option<&mut Charge>) -> Result<Bytes> {
        let name = self.encoding.as_ref().map(HeaderValue::as_bytes).filter(|name| *name != b"identity");
        let name = name
            .ok_or_else(|| Error::internal("A message is compressed, but its call has no grpc-encoding."))?;
        let coding = Coding::from_name(name).ok_or_else(|| {
            let name = quoted(&String::from_utf8_lossy(name));
            Error::new(
                Code::Unimplemented,
                format!("A message may be compressed by gzip or deflate, but not {name}."),
            )
        })?;
        tokio::task::block_in_place(|| coding.unpack(data, self.limit, charge)).map_err(|failure| {
            match failure {
                Unpacking::Damaged => Error::internal("A compressed message is damaged."),
                Unpacking::TooLarge(length) => self.too_large(length),
                Unpacking::Refused(error) => error,
            }
        })
    }

    /// In gRPC's words, which clients look for.
    fn too_large(&self, length: usize) -> Error {
        Error::too_large(format!("Received message larger than max ({length} vs. {})", self.limit))
    }
}

enum Sender {
    BeforeHeaders(SendResponse<Bytes>),
    Open(SendStream<Bytes>),
}

pub struct Outgoing {
    sender: Sender,
    patience: Duration,
    pub(super) status: StatusCode,
}

impl Outgoing {
    pub fn of_client(stream: SendStream<Bytes>) -> Self {
        Self { sender: Sender::Open(stream), patience: Duration::MAX, status: StatusCode::OK }
    }

    pub(super) fn of_server(respond: SendResponse<Bytes>, patience: Duration) -> Self {
        Self { sender: Sender::BeforeHeaders(respond), patience, status: StatusCode::OK }
    }

    /// Sends one message, whose large parts are not copied. The charge lasts until its last byte has left.
    pub async fn send(&mut self, parts: Vec<Bytes>, charge: Option<Charge>) -> Result<()> {
        let length: usize = parts.iter().map(Bytes::len).sum();
        let (mut pieces, mut copied) =
            (Vec::new(), Vec::with_capacity(PREFIX_BYTES + length.min(COPIED_BYTES)));
        copied.push(0);
        copied.extend((length as u32).to_be_bytes());
        for part in parts {
            if part.len() <= COPIED_BYTES {
                copied.extend_from_slice(&part);
            } else {
                pieces.extend([std::mem::take(&mut copied).into(), part]);
            }
        }
        pieces.push(copied.into());
        pieces.retain(|piece: &Bytes| !piece.is_empty());
        if let Some(charge) = charge {
            let last = pieces.pop().expect("a message has its prefix");
            pieces.push(charge.attach(last));
        }
        for piece in pieces {
            self.send_piece(piece).await?;
        }
        Ok(())
    }

    /// It ends when the peer has cancelled the call, or the connection is gone.
    pub async fn reset(&mut self) {
        let _ = poll_fn(|context| match &mut self.sender {
            Sender::BeforeHeaders(respond) => respond.poll_reset(context),
            Sender::Open(stream) => stream.poll_reset(context),
        })
        .await;
    }

    pub fn half_close(&mut self) {
        let _ = self.stream().map(|stream| stream.send_data(Bytes::new(), true));
    }

    pub(super) fn finish(mut self, outcome: Result<()>) {
        let mut trailers = HeaderMap::new();
        trailers
            .insert("grpc-status", outcome.as_ref().map_or_else(|error| error.code as u16, |()| 0).into());
        if let Err(error) = outcome {
            let text = utf8_percent_encode(&brief(&error.text), ESCAPED).to_string();
            trailers.insert("grpc-message", text.try_into().expect("it is all printable ASCII"));
            if error.kind == Kind::Transient {
                trailers.insert(TRANSIENT.0, HeaderValue::from_static(TRANSIENT.1));
            }
        }
        let _ = match &mut self.sender {
            Sender::Open(stream) => stream.send_trailers(trailers),
            Sender::BeforeHeaders(respond) => {
                let mut response = opening(self.status);
                response.headers_mut().extend(trailers);
                respond.send_response(response, true).map(drop)
            }
        };
    }

    /// Even a small piece waits for its window, since `h2` would keep it for ever.
    async fn send_piece(&mut self, mut piece: Bytes) -> Result<()> {
        let patience = self.patience;
        let stream = self.stream()?;
        while !piece.is_empty() {
            stream.reserve_capacity(piece.len());
            let capacity = stream.capacity();
            if capacity == 0 {
                let Ok(granted) = timeout(patience, poll_fn(|context| stream.poll_capacity(context))).await
                else {
                    stream.send_reset(Reason::CANCEL);
                    return Err(Error::deadline("The client takes no answers."));
                };
                granted.ok_or_else(|| ended("it was closed"))?.map_err(ended)?;
                continue;
            }
            stream.send_data(piece.split_to(capacity.min(piece.len())), false).map_err(ended)?;
        }
        Ok(())
    }

    fn stream(&mut self) -> Result<&mut SendStream<Bytes>> {
        if let Sender::BeforeHeaders(respond) = &mut self.sender {
            self.sender = Sender::Open(respond.send_response(opening(self.status), false).map_err(ended)?);
        }
        let Sender::Open(stream) = &mut self.sender else { unreachable!("the headers have just been sent") };
        Ok(stream)
    }
}

fn opening(status: StatusCode) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(http::header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-accept-encoding", HeaderValue::from_static("deflate,gzip"));
    response
}

fn ended(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Cancelled, format!("The call has ended: {cause}."))
}
