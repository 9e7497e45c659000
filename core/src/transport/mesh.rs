//! A process's links to its peers: it dials, accepts, and notices when one is lost.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use ring::rand::{SystemRandom, generate};
use tokio::io::Interest;
use tokio::time::timeout;

use super::client::Client;
pub use super::client::Credentials;
use super::encoding::{decode, id_of};
use super::handles::{HandleStore, Streams};
use super::kept::has_kept;
use super::link::{Inbox, Outbox, StreamLink};
use super::mailbox::Mailbox;
use super::shared_memory::Root;
use crate::error::{Error, Result};
use crate::execution::message::{Link, Links, Message, RequestId};
use crate::execution::threads::Threads;
use crate::proto::link::{Frame, frame};
use crate::server::grpc::{Incoming, Outgoing};
use crate::tasks::{self, Task};
use crate::tensor::Name;

const DIAL: Duration = Duration::from_secs(10);
const REDIAL: Duration = Duration::from_millis(500);
const EXPIRY_PERIOD: Duration = Duration::from_secs(5);

/// A worker that this process dials. Only the side that dials needs a route to the other.
#[derive(Default)]
struct Peer {
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    /// The task that keeps it linked.
    keeper: tokio::sync::Mutex<Option<Task<()>>>,
}

pub struct Mesh {
    /// It is new at every start. The process's own host or executor joins the links under it.
    pub id: Name,
    pub links: Arc<Links>,
    pub store: Arc<HandleStore>,
    mailbox: Option<Mailbox>,
    credentials: Credentials,
    peers: Mutex<HashMap<String, Arc<Peer>>>,
    /// Of the workers that it has dialled, by id.
    pub(super) addresses: Mutex<HashMap<Name, String>>,
    tasks: Mutex<Vec<Task<()>>>,
}

/// A link that is in use. Dropping it tells the process that its peer is lost.
struct Linked {
    mesh: Arc<Mesh>,
    peer: Name,
    link: Arc<dyn Link>,
}

impl Mesh {
    pub fn new(credentials: Credentials, root: Root) -> Arc<Self> {
        let random = generate(&SystemRandom::new()).expect("the system gives no random numbers");
        let id = Name::from(format!("{:016x}", u64::from_le_bytes(random.expose())));
        let store = Arc::new(HandleStore::new(root, id.clone()));
        let mailbox = Mailbox::open(&store.root, &id);
        let (links, peers, addresses, tasks) = Default::default();
        Arc::new(Self { id, links, store, mailbox, credentials, peers, addresses, tasks })
    }

    /// A host gives its threads, so that they read the mailbox themselves.
    pub fn start(self: &Arc<Self>, threads: Option<&Arc<Threads>>) -> std::io::Result<()> {
        let mut tasks = vec![tasks::spawn(self.clone().expire_leases())];
        match (&self.mailbox, threads) {
            (None, _) => {}
            (Some(mailbox), Some(threads)) => {
                let this = self.clone();
                threads.listen(mailbox.socket.as_fd(), move || this.read_mail())?;
            }
            (Some(mailbox), None) => {
                let (this, _entered) = (self.clone(), tasks::runtime().enter());
                let socket = tokio::net::UnixDatagram::from_std(mailbox.socket.try_clone()?)?;
                tasks.push(tasks::spawn(async move {
                    let drain = || {
                        this.read_mail();
                        Err::<(), _>(std::io::ErrorKind::WouldBlock.into())
                    };
                    let _ = socket.async_io(Interest::READABLE, drain).await;
                }));
            }
        }
        *self.tasks.lock() = tasks;
        Ok(())
    }

    /// A call of WorkloadService that takes and gives one message.
    pub async fn call(
        &self,
        address: &str,
        method: &str,
        request: Bytes,
        patience: Duration,
    ) -> Result<Bytes> {
        let call = async { self.client(address).await?.call(method, request).await };
        let late = |_| Error::deadline(format!("{address} did not answer within the timeout."));
        timeout(patience, call).await.map_err(late)?
    }

    /// Links to the worker at this address if there is no link yet, and again whenever that breaks.
    pub async fn dial(self: &Arc<Self>, address: &str) -> Result<()> {
        let peer = self.peer(address);
        let mut keeper = peer.keeper.lock().await;
        let answer = self.call(address, "Describe", Bytes::new(), DIAL).await?;
        // Of a WorkerInfo, only the id is read.
        let id =
            Identity::decode(answer).map_err(|_| Error::internal(format!("{address} is no worker.")))?.id;
        if !self.links.contains(&id) {
            *keeper = None;
            let (id, streams) = self.open(address).await?;
            self.addresses.lock().insert(id.clone(), address.into());
            let linked = self.add(id);
            *keeper = Some(tasks::spawn(self.clone().stay_linked(address.into(), linked, streams)));
        }
        Ok(())
    }

    pub async fn forget(&self, address: &str) {
        self.addresses.lock().retain(|_, own| own != address);
        let Some(peer) = self.peers.lock().remove(address) else { return };
        if let Some(keeper) = peer.keeper.lock().await.take() {
            keeper.abort();
            let _ = keeper.await;
        }
        peer.client.lock().await.take().inspect(|client| client.close());
    }

    /// Serves a stream that a peer has opened.
    pub async fn accept(self: &Arc<Self>, incoming: &mut Incoming, outgoing: &mut Outgoing) -> Result<()> {
        let Some(peer) = hello_from(incoming).await.filter(|peer| *peer != self.id) else { return Ok(()) };
        let linked = self.add(peer); // before the peer hears of it, and may use it
        outgoing.send(vec![self.hello()], None).await?;
        self.serve(linked, incoming, outgoing).await
    }

    pub async fn close(&self) {
        self.tasks.lock().clear();
        let addresses: Vec<_> = self.peers.lock().keys().cloned().collect();
        for address in addresses {
            self.forget(&address).await;
        }
        self.links.close();
        self.store.close();
    }

    fn peer(&self, address: &str) -> Arc<Peer> {
        self.peers.lock().entry(address.into()).or_default().clone()
    }

    async fn client(&self, address: &str) -> Result<Arc<Client>> {
        let peer = self.peer(address);
        let mut client = peer.client.lock().await;
        Ok(match client.as_ref().filter(|client| client.is_open()) {
            Some(open) => open.clone(),
            None => client.insert(Arc::new(Client::connect(address, &self.credentials).await?)).clone(),
        })
    }

    fn hello(&self) -> Bytes {
        Frame { kind: Some(frame::Kind::Hello(self.id.to_string())), ..Frame::default() }
            .encode_to_vec()
            .into()
    }

    async fn open(&self, address: &str) -> Result<(Name, (Incoming, Outgoing))> {
        let open = async {
            let client = self.client(address).await.ok()?;
            let mut streams = client.open("Execute", self.hello(), false).await.ok()?;
            Some((hello_from(&mut streams.0).await?, streams))
        };
        let refused = || Error::unavailable(format!("The worker at {address} did not accept a link."));
        timeout(DIAL, open).await.ok().flatten().ok_or_else(refused)
    }

    fn add(self: &Arc<Self>, peer: Name) -> (Linked, Outbox) {
        if let Some(old) = self.links.get(&peer) {
            self.lose(&peer, &old); // the peer gave it up before this end noticed
        }
        let (link, outbox) = StreamLink::new(&self.id, peer.clone(), self.store.clone());
        let link: Arc<dyn Link> = Arc::new(link);
        self.links.insert(peer.clone(), link.clone());
        self.with_receiver(|own| own.peer_found());
        (Linked { mesh: self.clone(), peer, link }, outbox)
    }

    /// The link goes first, so that nothing is sent by it after its loss has been dealt with.
    fn lose(self: &Arc<Self>, peer: &Name, link: &Arc<dyn Link>) {
        self.read_mail();
        if self.links.remove(peer, link) {
            self.with_receiver(|own| own.peer_lost(peer));
            self.store.expire(Some(peer));
        }
    }

    async fn serve(
        self: &Arc<Self>,
        (_linked, outbox): (Linked, Outbox),
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let read = async {
            let mut inbox = Inbox::default();
            while let Some(message) = incoming.message().await? {
                if let Some(frame) = inbox.read(message.data)? {
                    self.deliver(frame, &mut inbox.streams);
                }
            }
            Ok(())
        };
        tokio::select! {
            biased; // its last words may say what killed it
            ended = read => ended,
            ended = outbox.write_to(outgoing) => ended,
        }
    }

    /// It ends when another incarnation answers at the address, since that has none of our partitions.
    async fn stay_linked(
        self: Arc<Self>,
        address: String,
        mut linked: (Linked, Outbox),
        mut streams: (Incoming, Outgoing),
    ) {
        let peer = linked.0.peer.clone();
        loop {
            let _ = self.serve(linked, &mut streams.0, &mut streams.1).await;
            drop(streams);
            streams = loop {
                tasks::sleep(REDIAL).await;
                match self.open(&address).await {
                    Ok((found, streams)) if found == peer => break streams,
                    Ok(_) => return,
                    Err(_) => {}
                }
            };
            linked = self.add(peer.clone());
        }
    }

    fn read_mail(self: &Arc<Self>) {
        let deliver =
            |datagram| drop(Frame::decode(datagram).map(|frame| self.deliver(frame, &mut Streams::new())));
        self.mailbox.as_ref().inspect(|mailbox| mailbox.drain(deliver));
    }

    /// Whatever goes wrong with a message, its caller must not be left waiting.
    pub fn deliver(self: &Arc<Self>, frame: Frame, streams: &mut Streams) {
        let id = id_of(&frame);
        let work = AssertUnwindSafe(|| {
            let message = decode(frame, |handle| self.store.import(handle, streams))?;
            message.into_iter().for_each(|message| self.receive(message));
            Ok(())
        });
        if let Err(error) = catch_unwind(work).unwrap_or_else(|panic| Err(Error::from_panic(panic))) {
            self.fail(id, error);
        }
    }

    fn receive(self: &Arc<Self>, mut message: Message) {
        match &mut message {
            Message::Release(number) => return self.store.kept.release(*number),
            Message::Result(_, payload) => self.claim_kept(&mut payload.values),
            _ => {}
        }
        match message {
            Message::Execute(execute) if has_kept(&execute.payload.values) => {
                tasks::detach(self.clone().fetch_kept(execute));
            }
            message => self.links.send(&self.id, message),
        }
    }

    pub(super) fn fail(&self, id: RequestId, error: Error) {
        let driver = id.driver.clone();
        self.links.send(&driver, Message::Failure { id, error, host: self.id.clone(), spans: Vec::new() });
    }

    fn with_receiver(&self, tell: impl FnOnce(&dyn Link)) {
        self.links.get(&self.id).inspect(|own| tell(&**own));
    }

    async fn expire_leases(self: Arc<Self>) {
        loop {
            tasks::sleep(EXPIRY_PERIOD).await;
            self.store.expire(None);
            self.store.root.remove_abandoned();
        }
    }
}

impl Drop for Linked {
    fn drop(&mut self) {
        self.mesh.lose(&self.peer, &self.link);
    }
}

#[derive(Clone, prost::Message)]
struct Identity {
    #[prost(string, tag = "1")]
    id: String,
}

async fn hello_from(incoming: &mut Incoming) -> Option<Name> {
    match Frame::decode(incoming.message().await.ok()??.data).ok()?.kind? {
        frame::Kind::Hello(peer) if !peer.is_empty() => Some(peer.into()),
        _ => None,
    }
}
