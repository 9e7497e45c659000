//! Follows a client's frames on their way to `h2`, to do what that has no setting for.
//!
//! - It hides a reset of a stream that was never opened, for which `h2` would end the connection. grpcio below
//!   1.68 sends one when a call is cancelled or expires before its headers leave.
//! - It hides DATA frames that say nothing, of which `h2` takes only a hundred in a connection's life.
//! - It may hide answers to pings, so that `h2` does not send its second GOAWAY one round trip after the first.
//!   grpcio answers ahead of calls that it has begun, which would be refused, and could end the connection.
//! - It ends a connection that stands still within its greeting, a frame or a block of headers.
//! - It lets calls take their frames before more come, since `h2` never shrinks the table in which they wait.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::task::coop;

use crate::tasks;

const PREFACE_BYTES: usize = 24;
const HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const PING: u8 = 6;
const CONTINUATION: u8 = 9;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// A receiver must ignore a frame of a type that it does not know.
const UNKNOWN: u8 = 0xf0;
/// How far one read may go past the frame under way.
const READ_AHEAD_BYTES: usize = 32 << 10;
/// So many frames count as one of the 128 operations after which tokio makes a task yield.
const FRAMES_PER_OPERATION: usize = 8;

pub struct FrameFilter<S> {
    socket: S,
    /// What is left of the preface, or of the payload of the frame under way.
    to_skip: usize,
    highest_opened: u32,
    pub(super) hides_pongs: bool,
    /// A frame's header that has come only in part, or one that has been looked at but not yet taken.
    held: Vec<u8>,
    is_held_ready: bool,
    /// Whether a frame must follow: the greeting's SETTINGS, or the rest of a block of headers.
    owes_frame: bool,
    uncounted_frames: usize,
    patience: Duration,
    /// It is not set anew for each read, so a stall is found within twice the patience.
    timer: Option<BoxFuture<'static, ()>>,
    has_moved: bool,
}

impl<S> FrameFilter<S> {
    pub fn new(socket: S, patience: Duration) -> Self {
        Self {
            socket,
            to_skip: PREFACE_BYTES,
            highest_opened: 0,
            hides_pongs: false,
            held: Vec::new(),
            is_held_ready: false,
            owes_frame: true,
            uncounted_frames: 0,
            patience,
            timer: None,
            has_moved: false,
        }
    }

    /// For when there is nothing to read.
    fn poll_stall(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if let Some(timer) = &mut self.timer {
                ready!(timer.as_mut().poll(context));
                self.timer = None;
                if !self.has_moved {
                    return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
                }
            }
            if self.to_skip == 0 && self.held.is_empty() && !self.owes_frame {
                return Poll::Pending;
            }
            self.timer = Some(Box::pin(tasks::sleep(self.patience)));
            self.has_moved = false;
        }
    }

    /// Gives how many of the bytes it is done with. The rest begin a header.
    fn scan(&mut self, bytes: &mut [u8]) -> usize {
        let mut place = 0;
        loop {
            let skipped = self.to_skip.min(bytes.len() - place);
            (place, self.to_skip) = (place + skipped, self.to_skip - skipped);
            let Some(header) = bytes[place..].first_chunk_mut::<HEADER_BYTES>() else { return place };
            let stream = u32::from_be_bytes([header[5] & 0x7f, header[6], header[7], header[8]]);
            self.owes_frame = matches!(header[3], HEADERS | CONTINUATION) && header[4] & END_HEADERS == 0;
            self.uncounted_frames += 1;
            match header[3] {
                HEADERS => self.highest_opened = self.highest_opened.max(stream),
                RST_STREAM if stream > self.highest_opened => header[3] = UNKNOWN,
                DATA if header[..5] == [0; 5] => header[3] = UNKNOWN, // no length and no flag
                PING if self.hides_pongs && header[4] & ACK != 0 => header[3] = UNKNOWN,
                _ => {}
            }
            self.to_skip = HEADER_BYTES + u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize;
        }
    }
}

impl<S: AsyncRead + Unpin> FrameFilter<S> {
    fn poll_socket(&mut self, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.uncounted_frames >= FRAMES_PER_OPERATION {
            ready!(coop::poll_proceed(context)).made_progress();
            self.uncounted_frames -= FRAMES_PER_OPERATION;
        }
        let mut limited = (&mut self.socket).take((self.to_skip + READ_AHEAD_BYTES) as u64);
        let read = Pin::new(&mut limited).poll_read(context, out);
        self.has_moved |= read.is_ready();
        if read.is_ready() { read } else { self.poll_stall(context) }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FrameFilter<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = &mut *self;
        loop {
            if this.is_held_ready {
                let count = this.held.len().min(out.remaining());
                out.put_slice(this.held.drain(..count).as_slice());
                this.is_held_ready = !this.held.is_empty();
                return Poll::Ready(Ok(()));
            }
            if this.held.is_empty() {
                let start = out.filled().len();
                ready!(this.poll_socket(context, out))?;
                let done = start + this.scan(&mut out.filled_mut()[start..]);
                this.held.extend(&out.filled()[done..]);
                out.set_filled(done);
                if done > start || this.held.is_empty() {
                    return Poll::Ready(Ok(()));
                }
            }
            let mut header = [0; HEADER_BYTES];
            let mut rest = ReadBuf::new(&mut header[this.held.len()..]);
            ready!(this.poll_socket(context, &mut rest))?;
            if rest.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            let mut held = std::mem::take(&mut this.held);
            held.extend(rest.filled());
            this.is_held_ready = this.scan(&mut held) == HEADER_BYTES;
            this.held = held;
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FrameFilter<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
