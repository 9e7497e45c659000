//! The process's one pool of threads for sockets and timers. It starts when something first needs it.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// Work on more bytes than this would keep a thread's other requests waiting noticeably.
const HEAVY_BYTES: usize = 1 << 20;

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Only the first call decides the number of threads.
pub fn start(threads: usize) -> &'static Runtime {
    RUNTIME.get_or_init(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("dinfer-core").enable_all();
        builder.build().expect("the core's threads could not be started")
    })
}

pub fn runtime() -> &'static Runtime {
    start(1)
}

/// It is cancelled when it is dropped.
pub type Task<T> = AbortOnDropHandle<T>;

pub fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> Task<T> {
    AbortOnDropHandle::new(runtime().spawn(future))
}

pub fn detach(future: impl Future<Output = ()> + Send + 'static) {
    runtime().spawn(future);
}

/// Unlike tokio's own, any thread may await it. With no moment it never ends.
pub async fn sleep_until(moment: Option<Instant>) {
    let Some(moment) = moment else { return std::future::pending().await };
    let timer = {
        let _entered = runtime().enter();
        tokio::time::sleep_until(moment.into())
    };
    timer.await;
}

pub async fn sleep(duration: Duration) {
    if !duration.is_zero() {
        sleep_until(Instant::now().checked_add(duration)).await;
    }
}

/// Does work on so many bytes. If they are many, the thread's other tasks move to another first.
pub fn in_proportion<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > HEAVY_BYTES { tokio::task::block_in_place(work) } else { work() }
}
