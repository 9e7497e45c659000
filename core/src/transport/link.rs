//! A link to another process, over one long-lived gRPC stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use tokio::sync::mpsc;

use super::encoding::encode;
use super::handles::{CHUNK_BYTES, HandleStore, Recipient, Streams};
use super::mailbox::MailSlot;
use crate::error::{Error, Result};
use crate::execution::message::{Link, Message};
use crate::proto::link::{Chunk, Frame, frame};
use crate::server::grpc::Outgoing;
use crate::tensor::Name;

const FLUSH: Duration = Duration::from_millis(100);

/// A frame, and the tensors that must go ahead of it in chunks.
struct Bulk {
    streams: Vec<(u64, Bytes)>,
    written: usize,
    frame: Vec<u8>,
    store: Arc<HandleStore>,
}

impl Drop for Bulk {
    fn drop(&mut self) {
        self.store.streaming.fetch_sub(1, Relaxed);
    }
}

enum Item {
    Frame(Vec<u8>),
    Bulk(Bulk),
    Flush(std::sync::mpsc::Sender<()>),
}

pub struct StreamLink {
    peer: Name,
    store: Arc<HandleStore>,
    slot: Option<MailSlot>,
    outbox: mpsc::UnboundedSender<Item>,
}

pub struct Outbox(mpsc::UnboundedReceiver<Item>);

impl StreamLink {
    pub fn new(own_id: &str, peer: Name, store: Arc<HandleStore>) -> (Self, Outbox) {
        let shares_memory = store.root.is_shared_with(own_id) && store.root.is_shared_with(&peer);
        let slot = shares_memory.then(|| MailSlot::open(&store.root, &peer)).flatten();
        let (outbox, items) = mpsc::unbounded_channel();
        (Self { peer, store, slot, outbox }, Outbox(items))
    }

    /// Whether it has left already, as a datagram has.
    fn post(&self, message: Message) -> bool {
        let (to, mut streams) =
            (Recipient { id: &self.peer, shares_memory: self.slot.is_some() }, Streams::new());
        let frame =
            encode(message, |name, value, hints| self.store.export(name, value, hints, to, &mut streams));
        let frame = frame.encode_to_vec();
        if !streams.is_empty() {
            self.store.streaming.fetch_add(1, Relaxed);
            let bulk =
                Bulk { streams: streams.into_iter().collect(), written: 0, frame, store: self.store.clone() };
            let _ = self.outbox.send(Item::Bulk(bulk));
        } else if self.slot.as_ref().is_some_and(|slot| slot.post(&frame)) {
            return true;
        } else {
            let _ = self.outbox.send(Item::Frame(frame));
        }
        false
    }
}

impl Link for StreamLink {
    fn send(&self, message: Message) {
        self.post(message);
    }

    fn send_and_flush(&self, message: Message) {
        if !self.post(message) {
            let (sender, written) = std::sync::mpsc::channel();
            let _ = self.outbox.send(Item::Flush(sender));
            let _ = written.recv_timeout(FLUSH);
        }
    }
}

impl Outbox {
    /// Until the stream ends. Whole frames go between the chunks of large tensors, and never wait for those.
    pub async fn write_to(mut self, stream: &mut Outgoing) -> Result<()> {
        let mut bulks = VecDeque::new();
        loop {
            let item = match self.0.try_recv() {
                Ok(item) => Some(item),
                Err(_) if bulks.is_empty() => tokio::select! {
                    item = self.0.recv() => Some(item.ok_or_else(|| Error::unavailable("The link was closed."))?),
                    () = stream.reset() => return Ok(()),
                },
                Err(_) => None,
            };
            match item {
                Some(Item::Frame(frame)) => stream.send(vec![frame.into()], None).await?,
                Some(Item::Bulk(bulk)) => bulks.push_back(bulk),
                Some(Item::Flush(written)) => {
                    tokio::task::yield_now().await; // so that the connection writes what it has
                    let _ = written.send(());
                }
                None => {
                    let (frame, is_last) = bulks[0].next_frame();
                    if is_last {
                        bulks.pop_front();
                    }
                    stream.send(vec![frame.into()], None).await?;
                }
            }
        }
    }
}

impl Bulk {
    fn next_frame(&mut self) -> (Vec<u8>, bool) {
        let Some((stream, whole)) = self.streams.last() else {
            return (std::mem::take(&mut self.frame), true);
        };
        let end = whole.len().min(self.written + CHUNK_BYTES);
        let chunk =
            Chunk { stream: *stream, length: whole.len() as u64, data: whole.slice(self.written..end) };
        self.written = end % whole.len();
        if self.written == 0 {
            self.streams.pop();
        }
        (Frame { kind: Some(frame::Kind::Chunk(chunk)), ..Frame::default() }.encode_to_vec(), false)
    }
}

/// The reading end of a link. It puts together the tensors that come in chunks, one after another.
#[derive(Default)]
pub struct Inbox {
    /// Those that are whole, and wait for their frames.
    pub streams: Streams,
    /// The number and length of the one that is coming, and its bytes so far.
    partial: Option<((u64, u64), Vec<u8>)>,
}

impl Inbox {
    /// Gives the message's frame, unless that is a chunk. An error is to end the link.
    pub fn read(&mut self, message: Bytes) -> Result<Option<Frame>> {
        let frame = Frame::decode(message).map_err(|_| Error::input("A frame of a link is damaged."))?;
        let Some(frame::Kind::Chunk(chunk)) = &frame.kind else { return Ok(Some(frame)) };
        let (tensor, mut data) = self.partial.take().unwrap_or(((chunk.stream, chunk.length), Vec::new()));
        if tensor != (chunk.stream, chunk.length) {
            return Err(Error::input("A stream began a tensor before it had ended the last."));
        }
        let lacking = chunk.length as usize - data.len();
        if chunk.data.len() > lacking {
            return Err(Error::input("A stream brought more bytes than its tensor has."));
        }
        data.try_reserve_exact(lacking).map_err(|_| Error::limit("There is no memory for a tensor."))?;
        data.extend_from_slice(&chunk.data);
        if lacking == chunk.data.len() {
            self.streams.insert(chunk.stream, data.into());
        } else {
            self.partial = Some((tensor, data));
        }
        Ok(None)
    }
}
