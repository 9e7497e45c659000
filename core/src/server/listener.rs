//! What the ports of one server have in common: their limits, their connections, and how they stop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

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
use crate::tasks;

const BACKLOG: u32 = 4096;
const MAX_CONNECTIONS: u64 = 16_384;
/// For links, shared memory, clients' regions and Ray. It is never over half of what the process may have.
const SPARE_DESCRIPTORS: u64 = 1024;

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
        Arc::new(Self {
            access,
            max_message_bytes,
            patience,
            budgets: Totals::new(Limits::with_requests_of(max_message_bytes)),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
            places: Arc::new(Semaphore::new(connection_limit())),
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
            while let Some(accepted) = this.stopping.run_until_cancelled(listener.accept()).await {
                let Ok((tcp, _)) = accepted else {
                    tasks::sleep(Duration::from_millis(50)).await; // there may be no descriptor for now
                    continue;
                };
                let Ok(place) = this.places.clone().try_acquire_owned() else { continue };
                let (server, tls, serve) = (this.clone(), tls.clone(), serve.clone());
                this.connections.spawn(this.stopped.clone().run_until_cancelled_owned(async move {
                    if let Some(Some(socket)) =
                        server.stopping.run_until_cancelled(server.greet(tcp, tls)).await
                    {
                        Box::pin(serve(socket)).await;
                    }
                    drop(place);
                }));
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
        timeout(self.patience, tcp.readable()).await.ok()?.ok()?;
        let Some(config) = tls else { return Some(Box::new(tcp)) };
        let handshake = Box::pin(TlsAcceptor::from(config).accept(tcp));
        Some(Box::new(timeout(self.patience, handshake).await.ok()?.ok()?))
    }
}

/// It first takes as many descriptors as the system allows it.
fn connection_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(MAX_CONNECTIONS + SPARE_DESCRIPTORS);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    MAX_CONNECTIONS.min(allowed - SPARE_DESCRIPTORS.min(allowed / 2)) as usize
}
