//! What the ports of one server have in common: their limits, their connections, and how they stop.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryFutureExt};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{RwLock, Semaphore, watch};
use tokio::task::unconstrained;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::Access;
use super::budget::{Limits, Totals};
use crate::error::Error;
use crate::{log, tasks};

const BACKLOG: u32 = 4096;
const MAX_CONNECTIONS: u64 = 16_384;
/// For links, shared memory, clients' regions and Ray. It is never over half of what the process may have.
const SPARE_DESCRIPTORS: u64 = 1024;
const WARNING_PERIOD: Duration = Duration::from_secs(60);
/// How long the errors of overdue calls have to reach their clients.
const FLUSH: Duration = Duration::from_millis(500);
/// How long large calls are held before GOAWAY as clients leave, and again after it.
pub(super) const HOLD: Duration = Duration::from_millis(200);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

pub struct Server {
    pub access: Access,
    pub max_message_bytes: usize,
    /// How long a greeting, a request or an answer may stand still, and an HTTP connection be idle.
    pub patience: Duration,
    pub budgets: Arc<Totals>,
    /// After about this long a client is asked to connect again, so that a balancer can choose anew.
    pub max_age: OnceLock<Duration>,
    /// While it is false, new connections wait in the backlog.
    pub is_accepting: watch::Sender<bool>,
    /// The steps of a stop, in order. The ports close, and clients are asked to go, but all that they send is served.
    pub leaving: CancellationToken,
    /// Streams are read no further, and idle connections are closed.
    pub stopping: CancellationToken,
    /// Calls end with an error.
    pub overdue: CancellationToken,
    stopped: CancellationToken,
    /// While it is locked for writing, large calls do not end.
    pub(super) hold: RwLock<()>,
    places: Arc<Semaphore>,
    connections: TaskTracker,
}

impl Server {
    pub fn new(access: Access, max_message_bytes: usize, patience: Duration) -> Arc<Self> {
        raise_descriptor_limit();
        let stopping = CancellationToken::new();
        Arc::new(Self {
            access,
            max_message_bytes,
            patience,
            budgets: Totals::new(Limits::with_requests_of(max_message_bytes)),
            max_age: OnceLock::new(),
            is_accepting: watch::Sender::new(true),
            leaving: stopping.child_token(),
            stopping,
            overdue: CancellationToken::new(),
            hold: RwLock::new(()),
            stopped: CancellationToken::new(),
            places: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)),
            connections: TaskTracker::new(),
        })
    }

    pub fn listen<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        listener: std::net::TcpListener,
        tls: Option<Arc<ServerConfig>>,
        serve: impl Fn(Box<dyn Socket>) -> F + Send + Sync + 'static,
    ) -> std::io::Result<()> {
        let _entered = tasks::runtime().enter();
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, BACKLOG as i32)?;
        let (listener, this, serve) = (TcpListener::from_std(listener)?, self.clone(), Arc::new(serve));
        let port = listener.local_addr()?.port();
        self.connections.spawn(async move {
            let (mut next_warning, mut late) = (Instant::now(), 0..BACKLOG);
            let _ = this.leaving.run_until_cancelled(this.is_accepting.subscribe().wait_for(|is| *is)).await;
            while let Some(accepted) = this.accept(&listener, &mut late).await {
                let Ok((tcp, _)) = accepted else {
                    tasks::sleep(Duration::from_millis(50)).await; // there may be no descriptor for now
                    continue;
                };
                let place = this.places.clone().try_acquire_owned().ok();
                let Some(place) = place.filter(|_| leaves_spare_descriptors(&tcp)) else {
                    if Instant::now() >= next_warning {
                        next_warning = Instant::now() + WARNING_PERIOD;
                        log::warn(format!(
                            "Port {port} is closing new connections. The server takes at most {MAX_CONNECTIONS}, \
                             and fewer if `ulimit -n` is low."
                        ));
                    }
                    continue;
                };
                let (server, tls, serve) = (this.clone(), tls.clone(), serve.clone());
                // Each step is boxed, or a connection would keep the memory of all of them to its end.
                this.connections.spawn(async move {
                    let greeting = Box::pin(server.greet(tcp, tls));
                    if let Some(Some(socket)) = server.stopping.run_until_cancelled(greeting).await {
                        let serving = Box::pin(serve(socket));
                        server.stopped.run_until_cancelled(serving).await;
                    }
                    drop(place);
                });
            }
        });
        Ok(())
    }

    /// It may come before `stop`, where clients have another server to go to. They have this long to do so.
    ///
    /// A large call fails if it begins as GOAWAY arrives. Most begin when another ends, so none ends around then.
    pub async fn leave(&self, grace: Duration) {
        let hold = self.hold.write().await;
        tasks::sleep(HOLD).await;
        self.leaving.cancel();
        tasks::sleep(HOLD).await;
        drop(hold);
        self.take_step(&self.leaving, grace.saturating_sub(2 * HOLD)).await;
    }

    /// Calls that are under way have this long to end.
    pub async fn stop(&self, grace: Duration) {
        self.take_step(&self.stopping, grace).await;
        self.take_step(&self.overdue, FLUSH.min(grace)).await;
        self.stopped.cancel();
        self.connections.wait().await;
    }

    /// For a new connection. The jitter keeps those that came together from coming back together.
    pub(super) fn end_of_age(&self) -> Option<Instant> {
        Instant::now().checked_add(self.max_age.get()?.mul_f64(0.9 + 0.2 * fastrand::f64()))
    }

    async fn take_step(&self, step: &CancellationToken, grace: Duration) {
        step.cancel();
        self.connections.close();
        let _ = timeout(grace, self.connections.wait()).await;
    }

    /// Those in the backlog are still taken as the port closes, since they may have sent a request.
    async fn accept(
        &self,
        listener: &TcpListener,
        late: &mut Range<u32>,
    ) -> Option<std::io::Result<(TcpStream, SocketAddr)>> {
        let accepted = self.leaving.run_until_cancelled(listener.accept()).await;
        accepted.or_else(|| late.next().and_then(|_| unconstrained(listener.accept()).now_or_never()))
    }

    /// A connection that has said nothing yet takes next to no memory.
    async fn greet(&self, tcp: TcpStream, tls: Option<Arc<ServerConfig>>) -> Option<Box<dyn Socket>> {
        let _ = tcp.set_nodelay(true);
        // The system then finds a client that has vanished, or that takes nothing, in two minutes.
        let _ = sockopt::set_socket_keepalive(&tcp, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&tcp, Duration::from_secs(60)))
            .and_then(|()| sockopt::set_tcp_keepintvl(&tcp, Duration::from_secs(10)))
            .and_then(|()| sockopt::set_tcp_user_timeout(&tcp, 120_000));
        timeout(self.patience, tcp.peek(&mut [0])).await.ok()?.ok()?;
        let Some(config) = tls else { return Some(Box::new(tcp)) };
        let handshake = TlsAcceptor::from(config).accept(tcp).map_ok(Box::new).boxed();
        Some(timeout(self.patience, handshake).await.ok()?.ok()?)
    }
}

/// The error for a client that would otherwise see its connection drop.
pub(super) async fn once_overdue(overdue: &CancellationToken) -> Error {
    overdue.cancelled().await;
    Error::unavailable("The server has stopped before this request was finished.")
}

fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(MAX_CONNECTIONS + 2 * SPARE_DESCRIPTORS);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// The system gives out the lowest free number, so that tells how many are taken, by whatever part of the process.
fn leaves_spare_descriptors(tcp: &TcpStream) -> bool {
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (tcp.as_raw_fd() as u64) < allowed - SPARE_DESCRIPTORS.min(allowed / 2)
}
