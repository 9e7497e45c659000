//! Random plans on replicated stages, over links that reorder messages, with faults and cancellations.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use dinfer_core::error::{Error, Kind};
use dinfer_core::execution::executor::{Executor, Job, Options};
use dinfer_core::execution::host::Host;
use dinfer_core::execution::message::{Link, Links, Message};
use dinfer_core::execution::plan::{Destination, Plan, Wiring};
use dinfer_core::execution::workload::PartitionSpec;
use dinfer_core::tasks;
use dinfer_core::tensor::{Name, Value, Values};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::rig::{PATIENCE, host, names, number, served, tensor, until, wait, workload};

const REQUESTS: u64 = 30;

type Queue = Arc<Mutex<Vec<([usize; 2], Message)>>>;

struct Wire([usize; 2], Queue);

impl Link for Wire {
    fn send(&self, message: Message) {
        self.1.lock().push((self.0, message));
    }
}

/// Each process has its own links. The first is the driver's.
#[derive(Default)]
struct Network {
    processes: Vec<(Name, Arc<Links>)>,
    queue: Queue,
}

impl Network {
    fn add(&mut self, id: &str) -> Arc<Links> {
        let (links, place) = (Arc::<Links>::default(), self.processes.len());
        self.processes.push((id.into(), links.clone()));
        (0..place).for_each(|other| self.connect(place, other));
        links
    }

    fn connect(&self, one: usize, other: usize) {
        for [from, to] in [[one, other], [other, one]] {
            let wire = Arc::new(Wire([from, to], self.queue.clone()));
            self.processes[from].1.insert(self.processes[to].0.clone(), wire);
            self.receiver(from).inspect(|own| own.peer_found());
        }
    }

    /// What was on its way is lost.
    fn cut(&self, one: usize, other: usize) {
        for [from, to] in [[one, other], [other, one]] {
            let (links, peer) = (&self.processes[from].1, &self.processes[to].0);
            let Some(link) = links.get(peer) else { return };
            links.remove(peer, &link);
            self.queue.lock().retain(|(ends, _)| *ends != [from, to]);
            self.receiver(from).unwrap().peer_lost(peer);
        }
    }

    fn receiver(&self, place: usize) -> Option<Arc<dyn Link>> {
        self.processes[place].1.get(&self.processes[place].0)
    }

    fn deliver_one(&self, random: &mut Rng) -> bool {
        let mut queue = self.queue.lock();
        let Some(place) = random.choice(0..queue.len()) else { return false };
        let ([_, to], message) = queue.swap_remove(place);
        drop(queue);
        self.receiver(to).unwrap().send(message);
        true
    }
}

/// A number that counts as a holder of the token for as long as it exists.
struct Tracked([u8; 8], #[expect(dead_code)] Arc<()>);

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn tracked(number: u64, token: &Arc<()>) -> Value {
    tensor(Bytes::from_owner(Tracked(number.to_le_bytes(), token.clone())))
}

/// Partition n gives the tensor `t{n}`. Its low byte is always the request's `x`.
struct Node {
    stage: usize,
    inputs: Vec<Name>,
    output: Name,
}

impl Node {
    fn compute(&self, values: &Values) -> u64 {
        let mix = |sum: u64, name: &Name| sum.wrapping_mul(1_000_003).wrapping_add(number(values, name) + 1);
        (self.inputs.iter().fold(1, mix) << 16 >> 8) | (number(values, &self.inputs[0]) & 0xff)
    }
}

fn random_nodes(random: &mut Rng, stages: usize) -> Vec<Node> {
    let (mut tensors, mut nodes) = (names(&["x"]), Vec::new());
    for index in 0..random.usize(1..7) {
        let (count, output) = (random.usize(1..4), Name::from(format!("t{index}")));
        let mut inputs = tensors.clone();
        random.shuffle(&mut inputs);
        inputs.truncate(count);
        tensors.push(output.clone());
        nodes.push(Node { stage: random.usize(..stages), inputs, output });
    }
    nodes
}

fn readers(nodes: &[Node], tensor: &Name) -> Vec<Destination> {
    let reading = (0..).zip(nodes).filter(|(_, node)| node.inputs.contains(tensor));
    reading
        .map(|(partition, node)| Destination { stage: node.stage, partition, tensors: vec![tensor.clone()] })
        .collect()
}

fn is_refused(x: u64) -> bool {
    x % 7 == 3
}

/// Gives the model's outputs, and its plan.
fn deploy(
    nodes: &Arc<Vec<Node>>,
    hosts: &[Arc<Host>],
    token: &Arc<()>,
    random: &mut Rng,
) -> (Vec<Name>, Plan) {
    let (mut outputs, has_failed) = (Vec::new(), Arc::new(Mutex::new(HashSet::new())));
    let (refusing, flaky) = (random.usize(..nodes.len()), random.usize(..nodes.len()));
    for (index, node) in nodes.iter().enumerate() {
        let destinations = readers(nodes, &node.output);
        let results = Vec::from_iter((destinations.is_empty() || random.bool()).then(|| node.output.clone()));
        outputs.extend(results.clone());
        let spec = PartitionSpec {
            index: index as u32,
            inputs: node.inputs.len(),
            destinations,
            results,
            ..Default::default()
        };
        for host in &hosts[2 * node.stage..][..2] {
            let (nodes, token, has_failed) = (nodes.clone(), token.clone(), has_failed.clone());
            let run = workload(move |inputs, _| {
                let y = nodes[index].compute(&inputs);
                match y & 0xff {
                    x if index == refusing && is_refused(x) => Err(Error::input("It is refused.")),
                    x if index == flaky && x % 4 == 0 && has_failed.lock().insert(x) => {
                        Err(Error::unavailable("Not now.").of_kind(Kind::Transient))
                    }
                    _ => Ok(vec![(nodes[index].output.clone(), tracked(y, &token))]),
                }
            });
            host.load(spec.clone(), run);
        }
    }
    let wiring = Wiring { feeds: readers(nodes, &"x".into()), reports: outputs.len(), ..Wiring::default() };
    (outputs, Plan::new(wiring))
}

fn check(seed: u64) {
    let (mut random, mut network, token) = (Rng::with_seed(seed), Network::default(), Arc::new(()));
    let stages = random.usize(1..4);
    let executor = Executor::new("driver".into(), network.add("driver"), true);
    let ids: Vec<Name> = (0..2 * stages).map(|place| format!("host{place}").into()).collect();
    let hosts: Vec<_> = ids.iter().map(|id| host(id, &network.add(id))).collect();
    let nodes = Arc::new(random_nodes(&mut random, stages));
    let (outputs, plan) = deploy(&nodes, &hosts, &token, &mut random);
    let plan = Arc::new(plan);
    executor.route(&plan, Some(Ok(ids.chunks(2).map(Vec::from).collect())));
    if random.bool() {
        executor.peer_lost(&"another".into()); // so that runs are watched
    }

    for (one, other) in (1..=hosts.len()).flat_map(|one| (1..one).map(move |other| (one, other))) {
        if random.u8(..4) == 0 {
            network.cut(one, other); // so that the driver relays
        }
    }

    let start = |x| {
        let options = Options { priority: x % 3, traced: x % 2 == 1, ..served() };
        let mut job =
            Job::new(plan.clone(), vec![("x".into(), tracked(x, &token))], outputs.clone(), options);
        let executor = executor.clone();
        (x, tasks::spawn(async move { executor.run(&mut job).await }))
    };
    let mut requests: Vec<_> = (0..REQUESTS).map(start).collect();
    // A second loss of the driver's could rightly put a request in quarantine.
    let (mut may_lose_driver, began) = (true, std::time::Instant::now());
    while !requests.iter().all(|(_, task)| task.is_finished()) {
        assert!(began.elapsed() < PATIENCE, "a request is lost, with seed {seed}");
        if !network.deliver_one(&mut random) {
            std::thread::sleep(std::time::Duration::from_micros(100));
            continue;
        }
        let (one, other) = (random.usize(..=hosts.len()), random.usize(1..=hosts.len()));
        match random.u8(..200) {
            0 | 1 => drop(requests.swap_remove(random.usize(..requests.len()))),
            2 if one != other && (one != 0 || std::mem::take(&mut may_lose_driver)) => {
                network.cut(one, other);
                network.connect(one, other);
            }
            3 => executor.ping(),
            _ => {}
        }
    }

    for (x, task) in requests {
        let answer = wait(task).unwrap();
        if is_refused(x) {
            assert_eq!(answer.unwrap_err().text, "It is refused.", "seed {seed}");
            continue;
        }
        let (answer, mut expected) = (answer.unwrap(), crate::rig::one("x", x));
        nodes.iter().for_each(|node| expected.extend(crate::rig::one(&node.output, node.compute(&expected))));
        assert_eq!(answer.len(), outputs.len(), "seed {seed}");
        outputs
            .iter()
            .for_each(|name| assert_eq!(number(&answer, name), number(&expected, name), "seed {seed}"));
    }
    until(|| {
        executor.ping();
        while network.deliver_one(&mut random) {}
        Arc::strong_count(&plan) == 1
            && hosts.iter().all(|host| host.queued() == 0 && host.blockage().is_none())
    });
    drop(plan);
    hosts.iter().for_each(|host| host.close());
    until(|| {
        while network.deliver_one(&mut random) {}
        Arc::strong_count(&token) == 1
    });
    network.processes.iter().for_each(|(_, links)| links.close());
}

#[test]
fn every_request_gets_its_own_answer_and_nothing_is_left_held() {
    (0..30).for_each(check);
}
