//! A host's threads. The one that receives a request also runs it, so no request is handed between two.
//!
//! Idle threads wait together for the mailbox, and for work that another thread has made ready. The kernel
//! wakes the one that waited last, whose caches are the warmest. One is always left waiting, so that
//! cancellations, pings and other models' requests are heard during a run.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::caller::Work;

const WORK: u64 = 0;
const MAIL: u64 = 1;
const STACK_BYTES: usize = 8 << 20; // as Python's own threads have

thread_local! {
    /// The pool in which this thread is about to look for work.
    static POOL: Cell<*const Threads> = const { Cell::new(std::ptr::null()) };
    /// The work that it has made ready for itself. Another thread would run that with cold caches.
    static NEXT: RefCell<Option<Work>> = const { RefCell::new(None) };
}

/// For workloads whose language has a state for each thread.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// It must call the thread's body.
    pub around_thread: fn(Work),
    pub after_run: fn(),
}

impl Default for Hooks {
    fn default() -> Self {
        Self { around_thread: |body| body(), after_run: || {} }
    }
}

struct Waiting {
    epoll: OwnedFd,
    signal: OwnedFd,
}

#[derive(Default)]
struct State {
    ready: VecDeque<Work>,
    /// The threads that are not in a run.
    idle: usize,
    is_closed: bool,
}

#[derive(Default)]
pub struct Threads {
    hooks: Hooks,
    state: Mutex<State>,
    /// A host that only borrows its callers' threads needs none.
    waiting: OnceLock<Waiting>,
    read_mail: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Threads {
    pub fn new(hooks: Hooks) -> Arc<Self> {
        Arc::new(Self { hooks, ..Self::default() })
    }

    /// From now on a thread calls `read` when the socket has something new. It must read all of that.
    pub fn listen(
        self: &Arc<Self>,
        socket: BorrowedFd<'_>,
        read: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<()> {
        let _ = self.read_mail.set(Box::new(read));
        watch(&self.waiting()?.epoll, socket, MAIL)?;
        self.rouse(&mut self.state.lock())
    }

    /// Gives the work back if no thread can take it.
    pub(super) fn push(self: &Arc<Self>, work: Work) -> Option<Work> {
        let is_own_thread = POOL.get() == Arc::as_ptr(self);
        if is_own_thread && NEXT.with_borrow(Option::is_none) {
            return NEXT.replace(Some(work));
        }
        let mut state = self.state.lock();
        if !is_own_thread && (state.is_closed || self.rouse(&mut state).is_err()) {
            return Some(work);
        }
        state.ready.push_back(work);
        None
    }

    /// Runs that are under way or ready still end.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.signal();
    }

    fn rouse(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        self.waiting()?;
        if state.idle > 0 {
            self.signal();
            return Ok(());
        }
        let this = self.clone();
        let thread = std::thread::Builder::new().name("dinfer-run".into()).stack_size(STACK_BYTES);
        thread.spawn(move || (this.hooks.around_thread)(Box::new(move || this.serve())))?;
        state.idle += 1;
        Ok(())
    }

    fn serve(self: &Arc<Self>) {
        POOL.set(Arc::as_ptr(self));
        let Some(waiting) = self.waiting.get() else { return };
        let mut state = self.state.lock();
        loop {
            if let Some(work) = NEXT.take().or_else(|| state.ready.pop_front()) {
                state.idle -= 1;
                if !state.ready.is_empty() || (state.idle == 0 && self.read_mail.get().is_some()) {
                    let _ = self.rouse(&mut state); // failing that, this thread comes back to it
                }
                drop(state);
                work();
                (self.hooks.after_run)();
                state = self.state.lock();
                state.idle += 1;
            } else if state.is_closed {
                state.idle -= 1;
                return self.signal();
            } else {
                drop(state);
                let mut events = [MaybeUninit::<epoll::Event>::uninit(); 2];
                let woken = epoll::wait(&waiting.epoll, &mut events, None);
                let has_mail =
                    woken.is_ok_and(|(events, _)| events.iter().any(|event| { event.data }.u64() == MAIL));
                if let Some(read) = self.read_mail.get().filter(|_| has_mail) {
                    read();
                }
                state = self.state.lock();
            }
        }
    }

    fn signal(&self) {
        if let Some(waiting) = self.waiting.get() {
            let _ = rustix::io::write(&waiting.signal, &1u64.to_ne_bytes());
        }
    }

    fn waiting(&self) -> io::Result<&Waiting> {
        if let Some(waiting) = self.waiting.get() {
            return Ok(waiting);
        }
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        watch(&epoll, std::os::fd::AsFd::as_fd(&signal), WORK)?;
        Ok(self.waiting.get_or_init(|| Waiting { epoll, signal }))
    }
}

/// A workload may wait for runs that it starts itself, so its thread must leave those to others.
pub(super) fn occupied<T>(work: impl FnOnce() -> T) -> T {
    let pool = POOL.replace(std::ptr::null());
    let outcome = work();
    POOL.set(pool);
    outcome
}

/// By edges, so that each event wakes one thread.
fn watch(epoll: &OwnedFd, source: BorrowedFd<'_>, token: u64) -> io::Result<()> {
    Ok(epoll::add(
        epoll,
        source,
        epoll::EventData::new_u64(token),
        epoll::EventFlags::IN | epoll::EventFlags::ET,
    )?)
}
