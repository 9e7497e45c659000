//! What drivers and hosts say to each other, and the links that carry it.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::caller::Caller;
use super::span::{Span, Trace};
use crate::error::Error;
pub use crate::proto::link::notice::Event;
pub use crate::proto::link::{Call, Dependency, Envelope};
use crate::tensor::{Name, Values};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub driver: Name,
    pub number: u64,
    pub attempt: u32,
}

#[derive(Clone, Debug)]
pub struct SequenceStep {
    /// A driver never gives two sequences the same.
    pub number: u64,
    /// Whether a step has come before, so that a partition with state must not start fresh.
    pub continues: bool,
}

/// What travels with every part of a request.
#[derive(Default)]
pub struct Request {
    pub id: RequestId,
    pub model: Name,
    pub plan_id: Name,
    /// The host that was chosen for each stage.
    pub route: Vec<Name>,
    /// The hosts that may hand it back, because their stage has another.
    pub replaceable: Vec<Name>,
    pub outputs: Vec<Name>,
    pub deadline: Option<Instant>,
    /// 1 is the highest, and 0 ranks last.
    pub priority: u64,
    pub sequence: Option<SequenceStep>,
    /// Whether hosts tell the driver when they run it.
    pub watched: bool,
    /// Whether its spans, if it has a trace, include layers.
    pub layers: bool,
    /// Whether a workload is waiting for it.
    pub nested: bool,
    /// Only for a program.
    pub envelope: Option<Arc<Envelope>>,
    /// The outputs that only other hosts need, and that may so stay where they are.
    pub kept: Vec<Name>,
    /// The thread that waits for the answer, if that is in this process.
    pub caller: Option<Arc<Caller>>,
}

/// What a request has spent on its longest path so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub queue_ns: u64,
    pub compute_ns: u64,
    /// From a program: the rows of its batch for the first request of that, and 0 for the others.
    pub batch_rows: Option<u64>,
}

impl Times {
    pub fn longer(self, other: Self) -> Self {
        let total = |times: Self| times.queue_ns.saturating_add(times.compute_ns);
        if total(other) >= total(self) { other } else { self }
    }
}

#[derive(Debug, Default)]
pub struct Payload {
    pub values: Values,
    pub times: Times,
    pub trace: Option<Box<Trace>>,
    /// Those that need not travel with it.
    pub kept: Vec<Name>,
    /// Whether their bytes may change once it has been sent.
    pub is_borrowed: bool,
}

/// Some or all of one partition's inputs.
pub struct Execute {
    pub request: Arc<Request>,
    pub partition: u32,
    pub payload: Payload,
}

/// The run that sent a part of an answer.
pub struct Producer {
    pub host: Name,
    pub partition: u32,
}

pub enum Message {
    Execute(Execute),
    /// For the driver to pass on to this host, to which the sender has no link.
    Relay(Name, Execute),
    /// One partition's share of the outputs.
    Result(RequestId, Payload),
    /// One of the answers that a workload gives before its last. The run then sends nothing until `Proceed`.
    Part(RequestId, Producer, Payload),
    /// The driver has the latest part from this partition, and room for another.
    Proceed(RequestId, u32),
    Failure {
        id: RequestId,
        error: Error,
        host: Name,
        spans: Vec<Span>,
    },
    Cancel(RequestId),
    /// From a program to a gateway, which answers it as a host answers `Execute`.
    Call(RequestId, Box<Call>, Payload),
    Dependency(Dependency),
    /// The kept tensor with this number is no longer needed.
    Release(u64),
    EndSequence {
        driver: Name,
        number: u64,
    },
    Notice {
        event: Event,
        sender: Name,
        request: RequestId,
        peer: Name,
    },
}

impl Message {
    pub fn notice(event: Event, sender: &Name, request: RequestId) -> Self {
        Self::Notice { event, sender: sender.clone(), request, peer: Name::default() }
    }
}

/// The way to a host or a driver. Within one process, each is its own link.
pub trait Link: Send + Sync {
    /// It is safe from any thread, and never waits for the peer.
    fn send(&self, message: Message);

    /// Also waits, briefly, until the message has left this process.
    fn send_and_flush(&self, message: Message) {
        self.send(message);
    }

    /// Tells a host or driver of this process that a link was made.
    fn peer_found(&self) {}

    fn peer_lost(&self, _peer: &Name) {}
}

/// By the id of the peer. One that is lost is absent.
#[derive(Default)]
pub struct Links(RwLock<FxHashMap<Name, Arc<dyn Link>>>);

impl Links {
    pub fn get(&self, peer: &str) -> Option<Arc<dyn Link>> {
        self.0.read().get(peer).cloned()
    }

    pub fn contains(&self, peer: &str) -> bool {
        self.0.read().contains_key(peer)
    }

    pub fn all(&self) -> Vec<(Name, Arc<dyn Link>)> {
        self.0.read().iter().map(|(peer, link)| (peer.clone(), link.clone())).collect()
    }

    /// A message for a peer that is lost is dropped.
    pub fn send(&self, peer: &str, message: Message) {
        if let Some(link) = self.get(peer) {
            link.send(message);
        }
    }

    pub fn insert(&self, peer: Name, link: Arc<dyn Link>) {
        let _replaced = self.0.write().insert(peer, link);
    }

    /// Unless another link has taken its place.
    pub fn remove(&self, peer: &str, link: &Arc<dyn Link>) -> bool {
        let mut links = self.0.write();
        links.get(peer).is_some_and(|present| Arc::ptr_eq(present, link)) && links.remove(peer).is_some()
    }

    /// Every peer loses every other.
    pub fn close(&self) {
        let links = std::mem::take(&mut *self.0.write());
        for link in links.values() {
            links.keys().for_each(|peer| link.peer_lost(peer));
        }
    }
}
