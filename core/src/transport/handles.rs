//! The two ends of a MemCopy: a tensor becomes a handle, by the cheapest way that reaches its peer, and back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;

use super::shared_memory::{Pool, Reader, Root, Unreadable};
use crate::error::{Error, Result};
use crate::proto::link::TensorHandle;
use crate::proto::link::tensor_handle::Place;
use crate::tasks::in_proportion;
use crate::tensor::{DType, Name, Tensor, Value};
use crate::wording::quoted;

/// Up to this size, a datagram's copies cost less than keeping track of a segment.
const MAX_INLINE_ON_HOST_BYTES: usize = 16 << 10;
pub const CHUNK_BYTES: usize = 256 << 10;
const IDLE: Duration = Duration::from_secs(30);
const LEASE: Duration = Duration::from_secs(60);

pub const WAYS: [&str; 3] = ["inline", "shared_memory", "stream"];

/// The bytes of stream handles, by their numbers.
pub type Streams = HashMap<u64, Bytes>;

/// One for each process that exchanges tensors.
pub struct HandleStore {
    pub root: Root,
    pool: Pool,
    reader: Reader,
    /// By the places of [`WAYS`].
    pub sent: [AtomicU64; 3],
    /// The stream handles whose chunks are still to be written.
    pub(super) streaming: AtomicUsize,
}

impl HandleStore {
    pub fn new(root: Root, owner: Name) -> Self {
        let (pool, reader) = (Pool::new(&root, owner), Reader::new(root.clone()));
        Self { root, pool, reader, sent: Default::default(), streaming: 0.into() }
    }

    /// `neighbour` is the peer if it shares this memory. What must go as chunks is added to `streams`.
    pub fn export(
        &self,
        name: &str,
        value: &Value,
        neighbour: Option<&Name>,
        streams: &mut Streams,
    ) -> TensorHandle {
        let Some(tensor) = value.tensor() else {
            return TensorHandle { name: name.into(), ..Default::default() };
        };
        let data = tensor.data();
        let reader = neighbour.filter(|_| data.len() > MAX_INLINE_ON_HOST_BYTES);
        // A copy takes about a sixteenth of the time of other work on as many bytes.
        let segment =
            reader.and_then(|reader| in_proportion(data.len() / 16, || self.pool.write(data, reader)));
        let way = if segment.is_some() {
            1
        } else if data.len() <= CHUNK_BYTES {
            0
        } else {
            2
        };
        let number = self.sent[way].fetch_add(1, Relaxed);
        let place = match segment {
            Some(segment) => Place::Segment(segment),
            None if data.len() <= CHUNK_BYTES => Place::Inline(data.clone()),
            None => {
                streams.insert(number, data.clone());
                Place::Stream(number)
            }
        };
        let shape = tensor.shape().iter().map(|size| *size as u64).collect();
        TensorHandle { name: name.into(), dtype: tensor.dtype().name().into(), shape, place: Some(place) }
    }

    /// Also gives the way that it came. Shared memory is read in place.
    pub fn import(&self, handle: TensorHandle, streams: &mut Streams) -> Result<(Value, &'static str)> {
        let stale = |reason: String| {
            Error::unavailable(format!("The handle of {} is stale: {reason}.", quoted(&handle.name)))
        };
        let invalid = |reason: String| {
            Error::input(format!("The handle of {} is invalid: {reason}.", quoted(&handle.name)))
        };
        let (data, way) = match handle.place {
            None => return Ok((Value::Absent, WAYS[0])),
            Some(Place::Inline(data)) => (data, WAYS[0]),
            Some(Place::Segment(segment)) => match self.reader.read(segment) {
                Ok(data) => (data, WAYS[1]),
                Err(Unreadable::Stale(reason)) => return Err(stale(reason)),
                Err(Unreadable::Invalid(reason)) => return Err(invalid(reason)),
            },
            Some(Place::Stream(number)) => {
                (streams.remove(&number).ok_or_else(|| stale("its chunks have not come".into()))?, WAYS[2])
            }
        };
        let unknown = || invalid(format!("the type {} is unknown", quoted(&handle.dtype)));
        let dtype = DType::from_name(&handle.dtype).ok_or_else(unknown)?;
        let shape = handle.shape.iter().map(|size| *size as usize).collect();
        Ok((Value::Tensor(Tensor::new(dtype, shape, data).map_err(invalid)?), way))
    }

    pub fn live(&self) -> usize {
        self.pool.leased() + self.streaming.load(Relaxed)
    }

    /// Frees what is overdue, and whatever was for or from a peer that is gone.
    pub fn expire(&self, lost_peer: Option<&str>) {
        self.pool.retire(IDLE, LEASE, lost_peer);
        self.reader.unmap_retired(lost_peer);
    }

    pub fn close(&self) {
        self.pool.close();
    }
}
