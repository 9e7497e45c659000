//! What parses a peer's bytes. DINFER_FUZZ_ROUNDS sets how many damaged frames it is given.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dinfer_core::error::{Error, Kind};
use dinfer_core::execution::executor::Options;
use dinfer_core::execution::message::{
    Call, Dependency, Envelope, Event, Execute, Link, Message, Payload, Producer, Request, RequestId,
    SequenceStep, Times,
};
use dinfer_core::execution::span::{Span, Trace};
use dinfer_core::proto::link::{Chunk, Frame, frame};
use dinfer_core::tensor::{DType, Tensor, Value};
use dinfer_core::transport::encoding::{decode, encode};
use dinfer_core::transport::handles::{HandleStore, Recipient, Streams};
use dinfer_core::transport::link::Inbox;
use dinfer_core::transport::shared_memory::Root;
use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use prost::Message as _;

use crate::rig::{Folder, Rig, job, names, one, plan, replicas, spec, tensor, until, workload};

fn payload(large: usize) -> Payload {
    let strings = Tensor::new(DType::String, vec![1, 1], Bytes::from_static(b"\x02\0\0\0hi")).unwrap();
    let mut values = one("x", 7);
    values.extend([("s".into(), Value::Tensor(strings)), ("o".into(), Value::Absent)]);
    values.push(("y".into(), tensor(vec![3; large])));
    let spans = vec![Span { kind: "run".into(), ..Span::default() }];
    let trace =
        Trace { source: "host0".into(), source_partition: Some(1), sent_ns: 5, spans, ways: Vec::new() };
    Payload {
        values,
        times: Times { queue_ns: 1, compute_ns: 2, batch_rows: Some(3) },
        trace: Some(Box::new(trace)),
        ..Payload::default()
    }
}

const KINDS: usize = 12;

fn message(kind: usize, id: RequestId, deadline: Option<Instant>, large: usize) -> Message {
    let failure = |kind| {
        let error = Error::unavailable("No.").of_kind(kind);
        Message::Failure { id: id.clone(), error, host: "host0".into(), spans: vec![Span::default()] }
    };
    match kind {
        0 => {
            let request = Request {
                id,
                model: "model".into(),
                plan_id: "model".into(),
                route: names(&["host0", "host1"]),
                replaceable: names(&["host1"]),
                outputs: names(&["y"]),
                deadline,
                priority: 2,
                sequence: Some(SequenceStep { number: 3, continues: false }),
                watched: true,
                layers: true,
                nested: true,
                envelope: Some(Arc::new(Envelope { id: "id".into(), rows: 2, ..Envelope::default() })),
                kept: names(&["z"]),
                caller: None,
            };
            Message::Execute(Execute { request: Arc::new(request), partition: 0, payload: payload(large) })
        }
        1 => Message::Result(id, payload(large)),
        2 => Message::Part(id, Producer { host: "host0".into(), partition: 1 }, payload(large)),
        3 => failure(Kind::Transient),
        4 => failure(Kind::Busy),
        5 => Message::Cancel(id),
        6 => Message::EndSequence { driver: id.driver, number: 3 },
        7 => Message::Proceed(id, 1),
        8 => Message::Call(id, Box::new(Call { model: "other".into(), ..Call::default() }), payload(large)),
        9 => Message::Dependency(Dependency { caller: "model".into(), model: "other".into() }),
        10 => Message::Release(3),
        _ => Message::Notice {
            event: Event::Stalled,
            sender: "host0".into(),
            request: id,
            peer: "host1".into(),
        },
    }
}

fn to_frame(message: Message, store: &HandleStore) -> Frame {
    let to = Recipient { id: &"b".into(), shares_memory: true };
    encode(message, |name, value, hints| store.export(name, value, hints, to, &mut Streams::new()))
}

fn chunk(stream: u64, length: u64, data: &'static [u8]) -> Bytes {
    let kind = Some(frame::Kind::Chunk(Chunk { stream, length, data: data.into() }));
    Frame { kind, ..Frame::default() }.encode_to_vec().into()
}

#[test]
fn every_kind_of_message_survives_its_frame() {
    let (store, id) =
        (HandleStore::new(Root(None), "a".into()), RequestId { driver: "d".into(), number: 4, attempt: 2 });
    let cross = |frame: &Frame| {
        let frame = Inbox::default().read(frame.encode_to_vec().into()).unwrap().unwrap();
        decode(frame, |handle| store.import(handle, &mut Streams::new())).unwrap().unwrap()
    };
    for kind in 0..KINDS {
        let frame = to_frame(message(kind, id.clone(), None, 9), &store);
        assert_eq!(to_frame(cross(&frame), &store), frame);
    }
    for left in [Duration::ZERO, Duration::from_secs(1000)] {
        let deadline = Instant::now() + left;
        let crossed = cross(&to_frame(message(0, id.clone(), Some(deadline), 9), &store));
        let Message::Execute(execute) = crossed else { panic!("it is of another kind") };
        assert!((deadline..=Instant::now() + left).contains(&execute.request.deadline.unwrap()));
    }
}

#[test]
fn one_bad_handle_ends_the_leases_of_the_rest() {
    let folder = Folder::create();
    let store = HandleStore::new(folder.root(), "a".into());
    let mut frame = to_frame(Message::Result(RequestId::default(), payload(20_000)), &store);
    frame.payload.as_mut().unwrap().tensors[0].dtype.clear();
    assert_eq!(store.live(), 1);
    assert!(decode(frame, |handle| store.import(handle, &mut Streams::new())).is_err());
    assert_eq!(store.live(), 0);
}

#[test]
fn chunks_make_a_tensor_unless_they_contradict_each_other() {
    let after_first = |second| {
        let mut inbox = Inbox::default();
        inbox.read(chunk(1, 4, b"ab")).unwrap();
        inbox.read(second).map(|_| inbox.streams)
    };
    assert_eq!(after_first(chunk(1, 4, b"cd")).unwrap()[&1], b"abcd"[..]);
    for second in [chunk(1, 4, b"cde"), chunk(1, 1, b""), chunk(2, 4, b"cd"), Bytes::from_static(b"\xff")] {
        assert!(after_first(second).is_err());
    }
    assert!(Inbox::default().read(chunk(1, u64::MAX, b"a")).is_err());
}

fn damage(bytes: &mut Vec<u8>, random: &mut Rng) {
    let place = random.usize(..bytes.len());
    match random.u8(..8) {
        0 => bytes.insert(place, random.u8(..)),
        1 => bytes.extend_from_within(place..),
        2 => bytes.truncate(place + 1),
        3 => bytes[place] = random.u8(..10),
        4 => bytes[place] = random.u8(..),
        _ => bytes[place] ^= 1 << random.u8(..7),
    }
}

/// Damage to bytes seldom lengthens a number without breaking the frame.
fn exaggerate(frame: &mut Frame, random: &mut Rng) {
    let extreme = random.choice([0, 1 << 31, u32::MAX.into(), 1 << 63, u64::MAX]).unwrap();
    match (random.u8(..5), &mut frame.kind, &mut frame.payload) {
        (0, _, Some(payload)) => payload.queue_ns = extreme,
        (1, _, Some(payload)) => payload.tensors[0].shape.extend([extreme, random.u64(..2)]),
        (2, _, Some(payload)) => payload.tensors.truncate(2),
        (_, Some(frame::Kind::Execute(execute)), _) => {
            execute.seconds_left = random.choice([f64::NAN, f64::INFINITY, -1.0, extreme as f64]);
        }
        (_, Some(frame::Kind::Part(producer)), _) => producer.partition = extreme as u32,
        (_, Some(frame::Kind::Notice(notice)), _) => notice.event = random.i32(-1..10),
        _ => {}
    }
}

/// A peer that notes the panics which a host has caught.
#[derive(Default)]
struct Witness(Mutex<Vec<String>>);

impl Link for Witness {
    fn send(&self, message: Message) {
        if let Message::Failure { error, .. } = message {
            self.0.lock().extend(error.text.contains("fault of its own").then_some(error.text));
        }
    }
}

#[test]
fn damaged_frames_cause_no_panic() {
    let rounds = std::env::var("DINFER_FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap());
    let (folder, witness) = (Folder::create(), Arc::<Witness>::default());
    let store = HandleStore::new(folder.root(), "a".into());
    let mut decoded = 0;
    for seed in 0..u64::div_ceil(rounds, 50) {
        let (mut random, rig, plan, mut inbox) =
            (Rng::with_seed(seed), Rig::new(1), plan("model"), Inbox::default());
        let spec = dinfer_core::execution::workload::PartitionSpec {
            inputs: 4,
            keeps_state: false,
            ..spec("model")
        };
        rig.hosts[0].load(spec, workload(|inputs, _| Ok(inputs)));
        rig.links.insert("peer".into(), witness.clone());
        rig.executor.route(&plan, Some(Ok(replicas(&[&["peer"]]))));
        let mut attempt = None;
        for round in 0..50 {
            let kind = random.usize(..=KINDS);
            // The host's frames come from the peer, and the driver's are for an attempt that is under way.
            let (receiver, driver) =
                if matches!(kind, 0 | 5 | 6) { ("host0", "peer") } else { ("driver", "driver") };
            let (number, running) = attempt.get_or_insert((0, None));
            let running = running.get_or_insert_with(|| {
                let (executor, mut job) = (rig.executor.clone(), job(&plan, 0, Options::default()));
                *number += 1;
                Box::pin(async move { executor.run(&mut job).await })
            });
            let id = RequestId { driver: driver.into(), number: *number - 1, attempt: 0 };
            if running.now_or_never().is_some() {
                attempt = Some((*number, None));
            }
            let mut frame =
                to_frame(message(kind, id, None, if round % 8 == 0 { 20_000 } else { 9 }), &store);
            exaggerate(&mut frame, &mut random);
            let mut bytes = if kind == KINDS { chunk(0, 4, b"ab").to_vec() } else { frame.encode_to_vec() };
            (0..random.u8(..3)).for_each(|_| damage(&mut bytes, &mut random));
            if let Ok(Some(frame)) = inbox.read(bytes.into())
                && let Ok(Some(message)) = decode(frame, |handle| store.import(handle, &mut inbox.streams))
            {
                decoded += 1;
                rig.links.send(receiver, message);
            }
        }
        until(|| rig.hosts[0].blockage().is_none());
        store.expire(Some("b"));
        assert_eq!(*witness.0.lock(), [""; 0], "seed {seed}");
    }
    assert!(decoded > rounds / 10, "only {decoded} frames got past the parser");
}
