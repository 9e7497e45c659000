//! The two ends of a MemCopy: a tensor becomes a handle, by the cheapest way that reaches its peer, and back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;

use super::kept::KeptTensors;
use super::shared_memory::{Pool, Reader, Root, Unreadable};
use crate::error::{Error, Result};
use crate::proto::link::TensorHandle;
use crate::proto::link::tensor_handle::Place;
use crate::tasks::in_proportion;
use crate::tensor::{DType, Kept, Name, Tensor, Value};
use crate::wording::quoted;

/// Up to this size, a datagram's copies cost less than keeping track of a segment.
const MAX_INLINE_ON_HOST_BYTES: usize = 16 << 10;
pub const CHUNK_BYTES: usize = 256 << 10;
const IDLE: Duration = Duration::from_secs(30);
const LEASE: Duration = Duration::from_secs(60);

/// A kept tensor stays for another worker to fetch. One that is passed on goes as the handle that it came by.
pub const WAYS: [&str; 5] = ["inline", "shared_memory", "stream", "kept", "passed_on"];
const INLINE: usize = 0;
const SHARED_MEMORY: usize = 1;
const STREAM: usize = 2;
const KEPT: usize = 3;
const PASSED_ON: usize = 4;

static NEXT_STREAM: AtomicU64 = AtomicU64::new(0);

/// The bytes of stream handles, by their numbers.
pub type Streams = HashMap<u64, Bytes>;

#[derive(Clone, Copy)]
pub struct Recipient<'a> {
    pub id: &'a Name,
    pub shares_memory: bool,
}

/// What a message's sender says of one of its tensors.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    /// Its recipient only passes it on.
    pub may_stay: bool,
    /// Its bytes may change once the message has been sent.
    pub is_borrowed: bool,
}

/// One for each process that exchanges tensors.
pub struct HandleStore {
    pub root: Root,
    pool: Pool,
    reader: Reader,
    pub(super) kept: KeptTensors,
    /// By the places of [`WAYS`].
    pub sent: [AtomicU64; WAYS.len()],
    /// The stream handles whose chunks are still to be written.
    pub(super) streaming: AtomicUsize,
}

impl HandleStore {
    pub fn new(root: Root, owner: Name) -> Self {
        let (pool, reader, kept) =
            (Pool::new(&root, owner.clone()), Reader::new(root.clone()), KeptTensors::new(owner));
        Self { root, pool, reader, kept, sent: Default::default(), streaming: 0.into() }
    }

    /// What must go as chunks is added to `streams`.
    pub fn export(
        &self,
        name: &str,
        value: &Value,
        hints: Hints,
        to: Recipient<'_>,
        streams: &mut Streams,
    ) -> TensorHandle {
        let Some((dtype, shape)) = value.form() else {
            return TensorHandle { name: name.into(), ..Default::default() };
        };
        let (way, place) = match value {
            Value::Tensor(tensor) => self.place_for(tensor.data(), hints, to, streams),
            Value::Kept(kept) => (PASSED_ON, Place::Kept(kept.place.clone())),
            Value::Absent | Value::Object(..) => unreachable!("it has a form"),
        };
        self.sent[way].fetch_add(1, Relaxed);
        let shape = shape.iter().map(|size| *size as u64).collect();
        TensorHandle { name: name.into(), dtype: dtype.name().into(), shape, place: Some(place) }
    }

    fn place_for(
        &self,
        data: &Bytes,
        hints: Hints,
        to: Recipient<'_>,
        streams: &mut Streams,
    ) -> (usize, Place) {
        if to.shares_memory && data.len() > MAX_INLINE_ON_HOST_BYTES {
            if let Some(segment) = self.reader.pass_on(data, to.id) {
                return (PASSED_ON, Place::Segment(segment));
            }
            // A copy takes about a sixteenth of the time of other work on as many bytes.
            if let Some(segment) = in_proportion(data.len() / 16, || self.pool.write(data, to.id)) {
                return (SHARED_MEMORY, Place::Segment(segment));
            }
        }
        if data.len() <= CHUNK_BYTES {
            return (INLINE, Place::Inline(data.clone()));
        }
        let data = if hints.is_borrowed { Bytes::copy_from_slice(data) } else { data.clone() };
        if hints.may_stay {
            return (KEPT, Place::Kept(self.kept.keep(data, to.id)));
        }
        let number = NEXT_STREAM.fetch_add(1, Relaxed);
        streams.insert(number, data);
        (STREAM, Place::Stream(number))
    }

    /// Also gives the way that it came. Shared memory is read in place.
    pub fn import(&self, handle: TensorHandle, streams: &mut Streams) -> Result<(Value, &'static str)> {
        let stale = |reason: String| {
            Error::unavailable(format!("The handle of {} is stale: {reason}.", quoted(&handle.name)))
        };
        let invalid = |reason: String| {
            Error::input(format!("The handle of {} is invalid: {reason}.", quoted(&handle.name)))
        };
        let unknown = || invalid(format!("the type {} is unknown", quoted(&handle.dtype)));
        let dtype = || DType::from_name(&handle.dtype).ok_or_else(unknown);
        let shape = handle.shape.iter().map(|size| *size as usize).collect();
        let (data, way) = match handle.place {
            None => return Ok((Value::Absent, WAYS[INLINE])),
            Some(Place::Kept(place)) => {
                return Ok((
                    Value::Kept(Box::new(Kept { dtype: dtype()?, shape, place, claim: None })),
                    WAYS[KEPT],
                ));
            }
            Some(Place::Inline(data)) => (data, WAYS[INLINE]),
            Some(Place::Segment(segment)) => match self.reader.read(segment) {
                Ok(data) => (data, WAYS[SHARED_MEMORY]),
                Err(Unreadable::Stale(reason)) => return Err(stale(reason)),
                Err(Unreadable::Invalid(reason)) => return Err(invalid(reason)),
            },
            Some(Place::Stream(number)) => (
                streams.remove(&number).ok_or_else(|| stale("its chunks have not come".into()))?,
                WAYS[STREAM],
            ),
        };
        Ok((Value::Tensor(Tensor::new(dtype()?, shape, data).map_err(invalid)?), way))
    }

    pub fn live(&self) -> usize {
        self.pool.leased() + self.streaming.load(Relaxed) + self.kept.count()
    }

    /// Frees what is overdue, and whatever was for or from a peer that is gone.
    pub fn expire(&self, lost_peer: Option<&str>) {
        self.pool.retire(IDLE, LEASE, lost_peer);
        self.reader.unmap_retired(lost_peer);
        self.kept.expire(LEASE, lost_peer);
    }

    pub fn close(&self) {
        self.pool.close();
    }
}
