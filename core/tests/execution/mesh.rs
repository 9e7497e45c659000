//! Links over loopback.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use dinfer_core::error::{Code, Kind, Result};
use dinfer_core::execution::executor::{Executor, Job, Options};
use dinfer_core::execution::host::Host;
use dinfer_core::execution::plan::Plan;
use dinfer_core::proto::link::{Frame, Payload, RequestId, TensorHandle, frame, tensor_handle::Place};
use dinfer_core::server::access::Access;
use dinfer_core::server::grpc;
use dinfer_core::server::listener::Server;
use dinfer_core::tasks::{self, Task};
use dinfer_core::tensor::{Value, Values};
use dinfer_core::transport::handles::Streams;
use dinfer_core::transport::mesh::{Credentials, Mesh};
use dinfer_core::transport::shared_memory::Root;
use prost::Message as _;
use tokio::sync::Notify;

use crate::rig::{Folder, Gate, PATIENCE, host, names, plan, served, spec, tensor, until, wait, workload};

fn mesh(root: Root, token: &str) -> Arc<Mesh> {
    Mesh::new(Credentials { token: token.into(), tls: None }, root)
}

/// It gives back its input, and holds an empty one at the gate.
struct Worker {
    mesh: Arc<Mesh>,
    host: Arc<Host>,
    gate: Gate,
    cut: Notify,
}

impl grpc::Service for Worker {
    const PINGS: bool = false;

    async fn call(&self, call: &mut grpc::Call) -> Result<()> {
        if call.head.uri.path().ends_with("/Describe") {
            // A string alone is encoded as field 1, which is a WorkerInfo's id.
            return call.outgoing.send(vec![self.mesh.id.to_string().encode_to_vec().into()], None).await;
        }
        if call.head.uri.path().ends_with("/Fetch") {
            return self.mesh.serve_fetch(&mut call.incoming, &mut call.outgoing).await;
        }
        tokio::select! {
            ended = self.mesh.accept(&mut call.incoming, &mut call.outgoing) => ended,
            () = self.cut.notified() => Ok(()),
        }
    }
}

struct Pair {
    worker: Arc<Worker>,
    server: Arc<Server>,
    address: String,
    gateway: Arc<Mesh>,
    executor: Arc<Executor>,
    plan: Arc<Plan>,
}

impl Pair {
    fn new(root: Root) -> Self {
        let (own, gateway, gate) = (mesh(root.clone(), "token"), mesh(root, "token"), Gate::default());
        let (host, held) = (host(&own.id, &own.links), gate.clone());
        let echo = workload(move |mut inputs, _| {
            if inputs[0].1.size() == 0 {
                held.pass();
            }
            Ok(vec![("y".into(), inputs.remove(0).1)])
        });
        host.load(spec("model"), echo);
        own.start(Some(&host.threads)).unwrap();
        let worker = Arc::new(Worker { mesh: own, host, gate, cut: Notify::new() });
        let server =
            Server::new(Access { token: Some("token".into()), control_token: None }, 1 << 20, PATIENCE);
        let parts = (server.clone(), worker.clone());
        let serve = move |socket| grpc::serve(parts.0.clone(), parts.1.clone(), socket);
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        server.listen(listener, None, serve).unwrap();

        let (executor, plan) =
            (Executor::new(gateway.id.clone(), gateway.links.clone(), true), plan("model"));
        gateway.start(None).unwrap();
        wait(gateway.dial(&address)).unwrap();
        executor.route(&plan, Some(Ok([vec![worker.mesh.id.clone()]].into())));
        Self { worker, server, address, gateway, executor, plan }
    }

    fn start(&self, data: Vec<u8>, options: Options) -> Task<(Result<Values>, u32)> {
        let mut job = Job::new(self.plan.clone(), vec![("x".into(), tensor(data))], names(&["y"]), options);
        let executor = self.executor.clone();
        tasks::spawn(async move { (executor.run(&mut job).await, job.report.attempts) })
    }

    fn hold(&self, options: Options) -> Task<(Result<Values>, u32)> {
        let task = self.start(Vec::new(), options);
        until(|| self.worker.gate.arrivals() == 1);
        task
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.worker.gate.open();
        wait(self.gateway.close());
        wait(self.server.stop(Duration::ZERO));
        wait(self.worker.mesh.close());
        self.worker.host.close();
    }
}

#[test]
fn tensors_of_every_size_cross_at_once_with_and_without_shared_memory() {
    let folder = Folder::create();
    for (root, ways) in [(folder.root(), [20, 30, 0, 0, 0]), (Root(None), [30, 0, 20, 0, 0])] {
        let pair = Pair::new(root);
        let sizes = [1, 16 << 10, 256 << 10, (256 << 10) + 1, 512 << 10].repeat(10);
        let data = |request: usize| [&vec![request as u8; sizes[request] - 1][..], &[255]].concat();
        let tasks: Vec<_> = (0..sizes.len()).map(|request| pair.start(data(request), served())).collect();
        for (request, task) in tasks.into_iter().enumerate() {
            let (outputs, attempts) = wait(task).unwrap();
            assert!(outputs.unwrap()[0].1.tensor().unwrap().data()[..] == data(request) && attempts == 1);
        }
        assert_eq!(pair.gateway.store.sent.each_ref().map(|count| count.load(Relaxed)), ways);
        until(|| pair.gateway.store.live() + pair.worker.mesh.store.live() == 0);
    }
}

#[test]
fn a_cancellation_is_heard_during_a_run_and_ends_the_lease() {
    let folder = Folder::create();
    let pair = Pair::new(folder.root());
    let (_running, queued) = (pair.hold(served()), pair.start(vec![0; 100_000], served()));
    until(|| pair.worker.host.queued() == 1);
    assert_eq!(pair.gateway.store.live(), 1);
    drop(queued);
    until(|| pair.worker.host.queued() + pair.gateway.store.live() == 0);
}

#[test]
fn a_link_that_breaks_is_made_again_and_its_requests_are_run_again() {
    let pair = Pair::new(Root(None));
    let task = pair.hold(served());
    pair.worker.cut.notify_waiters();
    until(|| !pair.worker.mesh.links.contains(&pair.gateway.id));
    pair.worker.gate.open();
    let (outputs, attempts) = wait(task).unwrap();
    assert_eq!((outputs.unwrap().len(), attempts), (1, 2));
}

#[test]
fn a_worker_that_is_lost_fails_what_cannot_be_run_again() {
    let pair = Pair::new(Root(None));
    let task = pair.hold(Options::default());
    wait(pair.server.stop(Duration::ZERO));
    assert_eq!(wait(task).unwrap().0.unwrap_err().text, "A worker was lost during the request.");
}

#[test]
fn an_answer_that_cannot_be_read_fails_its_request() {
    let pair = Pair::new(Root(None));
    let task = pair.hold(Options::default());
    let handle = TensorHandle { name: "y".into(), place: Some(Place::Stream(0)), ..Default::default() };
    let frame = Frame {
        id: Some(RequestId { driver: pair.gateway.id.to_string(), number: 0, attempt: 0 }),
        payload: Some(Payload { tensors: vec![handle], ..Default::default() }),
        kind: Some(frame::Kind::Result(true)),
    };
    pair.gateway.deliver(frame, &mut Streams::new());
    assert!(wait(task).unwrap().0.unwrap_err().text.contains("is stale"));
}

#[test]
fn a_link_needs_the_token() {
    let (pair, stranger) = (Pair::new(Root(None)), mesh(Root(None), "another"));
    assert_eq!(wait(stranger.dial(&pair.address)).unwrap_err().code, Code::Unauthenticated);
    assert!(!pair.worker.mesh.links.contains(&stranger.id));
}

#[test]
fn a_call_that_is_never_answered_ends_at_its_timeout_or_when_its_worker_is_removed() {
    let (mesh, silent) = (mesh(Root(None), "token"), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = silent.local_addr().unwrap().to_string();
    let start = |patience| {
        let (mesh, address) = (mesh.clone(), address.clone());
        tasks::spawn(async move { mesh.call(&address, "Describe", Bytes::new(), patience).await })
    };
    let (call, _connection) = (start(2 * PATIENCE), silent.accept().unwrap());
    assert_eq!(wait(start(Duration::from_millis(20))).unwrap().unwrap_err().code, Code::DeadlineExceeded);
    wait(mesh.forget(&address));
    assert_eq!(wait(call).unwrap().unwrap_err().code, Code::Unavailable);
}

#[test]
fn a_kept_tensor_goes_from_worker_to_worker_and_is_freed_with_its_handle() {
    let (first, second, sent) = (Pair::new(Root(None)), Pair::new(Root(None)), tensor(vec![7; 1 << 20]));
    wait(first.gateway.dial(&second.address)).unwrap();
    let run = |worker: &Pair, x: &Value, kept: &[&str]| {
        first.executor.route(&first.plan, Some(Ok([vec![worker.worker.mesh.id.clone()]].into())));
        let options = Options { kept: names(kept), has_leased_inputs: true, ..served() };
        let mut job = Job::new(first.plan.clone(), vec![("x".into(), x.clone())], names(&["y"]), options);
        wait(first.executor.run(&mut job)).map(|mut outputs| outputs.remove(0).1)
    };
    let kept = run(&first, &sent, &["y"]).unwrap();
    assert!(matches!(kept, Value::Kept(_)));
    for reader in [&first, &second] {
        assert_eq!(run(reader, &kept, &[]).unwrap().tensor(), sent.tensor());
    }
    drop(kept);
    until(|| first.worker.mesh.store.live() == 0);

    let lost = run(&first, &sent, &["y"]).unwrap();
    wait(first.server.stop(Duration::ZERO));
    assert_eq!(run(&second, &lost, &[]).unwrap_err().kind, Kind::Unfetched);
}
