//! Tensors that go from one step of an ensemble to the next on another machine, without passing the gateway.
//!
//! The worker that computed one keeps it, and the gateway hands its handle to the next worker, which fetches it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use prost::Message as _;
use rustc_hash::FxHashMap;

use super::mesh::Mesh;
use crate::error::{Error, Kind, Result};
use crate::execution::message::{Execute, Links, Message};
use crate::proto::link::{Chunk, KeptTensor};
use crate::server::grpc::{Incoming, Outgoing};
use crate::tensor::{Name, Tensor, Value, Values};
use crate::wording::quoted;

/// A fetch may take this long, and as much more as its bytes would on a slow network.
const FETCH: Duration = Duration::from_secs(3);
const SLOW_BYTES_PER_SECOND: f64 = 10e6;

struct Entry {
    data: Bytes,
    gateway: Name,
    since: Instant,
}

/// Those that this process keeps.
pub(super) struct KeptTensors {
    owner: Name,
    /// With the latest number.
    entries: Mutex<(FxHashMap<u64, Entry>, u64)>,
}

impl KeptTensors {
    pub fn new(owner: Name) -> Self {
        Self { owner, entries: Mutex::default() }
    }

    pub fn keep(&self, data: Bytes, gateway: &Name) -> KeptTensor {
        let ((entries, number), length) = (&mut *self.entries.lock(), data.len() as u64);
        *number += 1;
        entries.insert(*number, Entry { data, gateway: gateway.clone(), since: Instant::now() });
        KeptTensor { owner: self.owner.to_string(), number: *number, length, address: String::new() }
    }

    pub fn release(&self, number: u64) {
        let _entry = self.entries.lock().0.remove(&number);
    }

    pub fn expire(&self, longest: Duration, lost_gateway: Option<&str>) {
        let is_due = |_: &u64, entry: &mut Entry| {
            entry.since.elapsed() > longest || Some(&*entry.gateway) == lost_gateway
        };
        let _entries: Vec<_> = self.entries.lock().0.extract_if(is_due).collect();
    }

    pub fn count(&self) -> usize {
        self.entries.lock().0.len()
    }

    fn get(&self, place: &KeptTensor) -> Result<Bytes> {
        let data = self.entries.lock().0.get(&place.number).map(|entry| entry.data.clone());
        data.filter(|_| *self.owner == place.owner)
            .ok_or_else(|| Error::unavailable("Its worker no longer has it."))
    }
}

struct Claim {
    links: Arc<Links>,
    owner: String,
    number: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.links.send(&self.owner, Message::Release(self.number));
    }
}

pub(super) fn has_kept(values: &Values) -> bool {
    values.iter().any(|(_, value)| matches!(value, Value::Kept(_)))
}

impl Mesh {
    /// At the gateway. From now on their owners keep them only while these values or their copies last.
    pub(super) fn claim_kept(&self, values: &mut Values) {
        for (_, value) in values {
            if let Value::Kept(kept) = value {
                let KeptTensor { owner, number, address, .. } = &mut kept.place;
                *address = self.addresses.lock().get(&**owner).cloned().unwrap_or_default();
                kept.claim = Some(Arc::new(Claim {
                    links: self.links.clone(),
                    owner: owner.clone(),
                    number: *number,
                }));
            }
        }
    }

    /// At the next worker, whose host then gets the request.
    pub(super) async fn fetch_kept(self: Arc<Self>, mut execute: Execute) {
        let fetches = execute.payload.values.iter_mut().map(|(name, value)| self.fetch(name, value));
        match try_join_all(fetches).await {
            Ok(_) => self.links.send(&self.id, Message::Execute(execute)),
            Err(error) => self.fail(execute.request.id.clone(), error),
        }
    }

    async fn fetch(&self, name: &Name, value: &mut Value) -> Result<()> {
        let Value::Kept(kept) = value else { return Ok(()) };
        let data = if *self.id == kept.place.owner {
            self.store.kept.get(&kept.place)
        } else {
            self.ask_for(&kept.place).await
        };
        let tensor = data
            .map_err(|error| error.text)
            .and_then(|data| Tensor::new(kept.dtype, kept.shape.clone(), data));
        let failed = |reason| {
            Error::unavailable(format!("The tensor {} cannot be fetched: {reason}", quoted(name)))
                .of_kind(Kind::Unfetched)
        };
        *value = Value::Tensor(tensor.map_err(failed)?);
        Ok(())
    }

    async fn ask_for(&self, place: &KeptTensor) -> Result<Bytes> {
        let patience = FETCH + Duration::from_secs_f64(place.length as f64 / SLOW_BYTES_PER_SECOND);
        let answer = self.call(&place.address, "Fetch", place.encode_to_vec().into(), patience).await?;
        Ok(Chunk::decode(answer).map_err(|error| Error::internal(error.to_string()))?.data)
    }

    pub async fn serve_fetch(&self, incoming: &mut Incoming, outgoing: &mut Outgoing) -> Result<()> {
        let place = KeptTensor::decode(incoming.only_message().await?.data);
        let place = place.map_err(|_| Error::input("The request is not a valid message for this call."))?;
        let chunk = Chunk { stream: place.number, length: place.length, data: self.store.kept.get(&place)? };
        outgoing.send(vec![chunk.encode_to_vec().into()], None).await
    }
}
