//! What the ports of one server have in common: their limits, their connections, and how they stop.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryFutureExt};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::Access;
use super::budget::{Limits, Totals};
use crate::{log, tasks};

const BACKLOG: u32 = 4096;
const MAX_CONNECTIONS: u64 = 16_384;
/// For links, shared memory, clients' regions and Ray. It is never over half of what the process may have.
const SPARE_DESCRIPTORS: u64 = 1024;
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

pub struct Server {
    pub access: Access,
    pub max_message_bytes: usize,
    /// How long a greeting, a request or an answer may stand still, and an HTTP connection be idle.
    pub patience: Duration,
    pub budgets: Arc<Totals>,
    /// No new connection or call is taken once this is cancelled.
    pub stopping: CancellationToken,
    stopped: CancellationToken,
    places: Arc<Semaphore>,
    connections: TaskTracker,
}

impl Server {
    pub fn new(access: Access, max_message_bytes: usize, patience: Duration) -> Arc<Self> {
        raise_descriptor_limit();
        Arc::new(Self {
            access,
            max_message_bytes,
            patience,
            budgets: Totals::new(Limits::with_requests_of(max_message_bytes)),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
            places: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)),
            connections: TaskTracker::new(),
        })
    }

    /// Gives the port that it got.
    pub fn listen<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        address: SocketAddr,
        tls: Option<Arc<ServerConfig>>,
        serve: impl Fn(Box<dyn Socket>) -> F + Send + Sync + 'static,
    ) -> std::io::Result<u16> {
        let _entered = tasks::runtime().enter();
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, !address.ip().is_unspecified())?;
        }
        socket.bind(address)?;
        let (listener, this, serve) = (socket.listen(BACKLOG)?, self.clone(), Arc::new(serve));
        let port = listener.local_addr()?.port();
        self.connections.spawn(async move {
            let mut next_warning = Instant::now();
            while let Some(accepted) = this.stopping.run_until_cancelled(listener.accept()).await {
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
        Ok(port)
    }

    /// Calls that are under way have this long to end.
    pub async fn stop(&self, grace: Duration) {
        self.stopping.cancel();
        self.connections.close();
        let _ = timeout(grace, self.connections.wait()).await;
        self.stopped.cancel();
        self.connections.wait().await;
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
