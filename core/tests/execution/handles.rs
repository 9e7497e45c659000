use std::time::Duration;

use dinfer_core::error::{Code, Result};
use dinfer_core::proto::link::tensor_handle::Place;
use dinfer_core::proto::link::{Segment, TensorHandle};
use dinfer_core::tensor::{DType, Tensor, Value, push_string};
use dinfer_core::transport::handles::{HandleStore, Hints, Recipient, Streams};
use dinfer_core::transport::mailbox::{MailSlot, Mailbox};
use dinfer_core::transport::shared_memory::{Pool, Reader, Root};

use crate::rig::{Folder, export, tensor};

const LARGE: usize = 100_000;

struct Pair {
    sender: HandleStore,
    receiver: HandleStore,
    folder: Folder,
}

impl Pair {
    fn new() -> Self {
        let folder = Folder::create();
        let [sender, receiver] = ["a", "b"].map(|id| HandleStore::new(folder.root(), id.into()));
        Self { sender, receiver, folder }
    }

    fn export(&self, byte: u8) -> TensorHandle {
        export(&self.sender, &tensor(vec![byte; LARGE]), true, &mut Streams::new())
    }

    fn import(&self, handle: TensorHandle) -> Result<Tensor> {
        Ok(self.receiver.import(handle, &mut Streams::new())?.0.tensor().unwrap().clone())
    }
}

fn segment(handle: &mut TensorHandle) -> &mut Segment {
    let Some(Place::Segment(segment)) = &mut handle.place else { panic!("it is not in shared memory") };
    segment
}

#[test]
fn a_tensor_arrives_unchanged_by_the_cheapest_way() {
    let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(0));
    let cases = [
        (true, vec![], "inline"),
        (true, vec![3, 0], "inline"),
        (true, vec![2, 512], "inline"),
        (true, vec![2, 8193], "shared_memory"),
        (false, vec![2, 8193], "inline"),
        (false, vec![(256 << 10) + 1], "stream"),
    ];
    for (is_neighbour, shape, way) in cases {
        for name in ["bool", "int4", "bfloat16", "float32", "string"] {
            let (dtype, mut data) = (DType::from_name(name).unwrap(), Vec::new());
            let count: usize = shape.iter().product();
            if dtype == DType::String {
                (0..count).for_each(|place| push_string(&mut data, &b"ab"[..place % 3]));
            } else {
                data.resize(count * dtype.size(), 0);
                random.fill(&mut data);
            }
            let (sent, mut streams) =
                (Tensor::new(dtype, shape.clone(), data.into()).unwrap(), Streams::new());
            let handle = export(&pair.sender, &Value::Tensor(sent.clone()), is_neighbour, &mut streams);
            let (value, taken) = pair.receiver.import(handle, &mut streams).unwrap();
            assert!(value.tensor() == Some(&sent) && streams.is_empty(), "{name} {shape:?}");
            assert_eq!(taken, way, "{name} {shape:?}");
        }
    }
    let absent = export(&pair.sender, &Value::Absent, false, &mut Streams::new());
    assert!(matches!(pair.receiver.import(absent, &mut Streams::new()), Ok((Value::Absent, _))));
    assert_eq!(pair.sender.live(), 0);
}

#[test]
fn a_segment_is_reused_only_when_every_view_is_gone() {
    let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(0));
    let (mut views, mut segments) = (Vec::new(), std::collections::HashSet::new());
    for byte in 0..=255 {
        let mut handle = pair.export(byte);
        segments.insert(segment(&mut handle).number);
        views.push((byte, pair.import(handle).unwrap().data().slice(LARGE - 10..)));
        assert_eq!(pair.sender.live(), views.len());
        assert!(views.iter().all(|(byte, view)| view[..] == [*byte; 10]));
        while views.len() > random.usize(..8) {
            views.swap_remove(random.usize(..views.len()));
        }
    }
    assert!(segments.len() <= 8);
}

#[test]
fn a_handle_that_is_stale_or_does_not_match_its_bytes_is_refused() {
    type Damage = fn(&mut TensorHandle);
    let cases: [(Damage, Code); 9] = [
        (|handle| segment(handle).owner = "c".into(), Code::Unavailable),
        (|handle| segment(handle).owner = "a/../dinfer-a".into(), Code::Unavailable),
        (|handle| segment(handle).number += 1, Code::Unavailable),
        (|handle| segment(handle).lease += 1, Code::Unavailable),
        (|handle| handle.place = Some(Place::Stream(0)), Code::Unavailable),
        (|handle| segment(handle).length = u64::MAX, Code::InvalidArgument),
        (|handle| handle.shape = vec![1 << 63, 2], Code::InvalidArgument),
        (|handle| handle.dtype = "object".into(), Code::InvalidArgument),
        (|handle| handle.dtype = "string".into(), Code::InvalidArgument),
    ];
    for (damage, code) in cases {
        let pair = Pair::new();
        let mut handle = pair.export(1);
        damage(&mut handle);
        let error = pair.import(handle).unwrap_err();
        assert_eq!(error.code, code, "{error}");
        assert_eq!(pair.sender.live(), usize::from(code == Code::Unavailable), "{error}");
    }
}

#[test]
fn a_handle_is_stale_once_its_segment_has_a_new_lease() {
    let pair = Pair::new();
    let first = pair.export(1);
    drop(pair.import(first.clone()));
    let _second = pair.export(2);
    assert!(pair.import(first).unwrap_err().text.contains("its lease has ended"));
}

#[test]
fn an_overdue_lease_is_freed_without_harm_to_a_slow_reader() {
    let folder = Folder::create();
    let (pool, reader) = (Pool::new(&folder.root(), "a".into()), Reader::new(folder.root()));
    let view = reader.read(pool.write(&[1; LARGE], &"b".into()).unwrap()).unwrap();
    pool.retire(Duration::MAX, Duration::ZERO, None);
    reader.unmap_retired(None);
    assert_eq!(pool.leased(), 0);
    pool.write(&[2; LARGE], &"b".into()).unwrap();
    assert!(view[..] == [1; LARGE]);
    drop(view);
    assert_eq!(pool.leased(), 1);
}

#[test]
fn what_was_leased_to_a_lost_peer_is_freed_at_once() {
    let pair = Pair::new();
    pair.export(1);
    pair.sender.expire(Some("c"));
    assert_eq!(pair.sender.live(), 1);
    pair.sender.expire(Some("b"));
    assert_eq!(pair.sender.live(), 0);
    assert_eq!(pair.folder.0.join("dinfer-a").read_dir().unwrap().count(), 0);
}

#[test]
fn with_no_room_in_shared_memory_tensors_go_by_the_link() {
    let (pair, value) = (Pair::new(), tensor(vec![0; 20_000]));
    let is_shared = |store: &HandleStore| {
        matches!(export(store, &value, true, &mut Streams::new()).place, Some(Place::Segment(_)))
    };
    assert_eq!((0..260).filter(|_| is_shared(&pair.sender)).count(), 256);
    for root in [None, Some(pair.folder.0.join("absent"))] {
        assert!(!is_shared(&HandleStore::new(Root(root), "c".into())));
    }
}

#[test]
fn only_abandoned_folders_are_swept() {
    let Pair { sender, receiver: _alive, folder } = Pair::new();
    std::fs::create_dir(folder.0.join("dinfer-models")).unwrap();
    drop(sender); // as when it is killed: the lock goes, and the folder stays
    folder.root().remove_abandoned();
    let exists = |name| folder.0.join(name).exists();
    assert_eq!(["dinfer-a", "dinfer-b", "dinfer-models"].map(exists), [false, true, true]);
}

#[test]
fn a_full_mailbox_declines_and_loses_nothing() {
    let pair = Pair::new();
    let mailbox = Mailbox::open(&pair.folder.root(), "b").unwrap();
    let slot = MailSlot::open(&pair.folder.root(), "b").unwrap();
    assert!(!slot.post(&[0; (128 << 10) + 1]));
    let posted: Vec<_> = (0..100_000u32).map(u32::to_le_bytes).take_while(|frame| slot.post(frame)).collect();
    let mut delivered = Vec::new();
    mailbox.drain(|frame| delivered.push(frame));
    assert!((1..100_000).contains(&posted.len()));
    assert_eq!(delivered.concat(), posted.concat());
    assert!(slot.post(b"again"));
}

#[test]
fn a_tensor_that_is_passed_on_is_not_copied_and_stays_until_its_last_reader_is_done() {
    let pair = Pair::new();
    let third = HandleStore::new(pair.folder.root(), "c".into());
    let sent = Tensor::new(DType::UInt8, vec![LARGE], (0..LARGE).map(|place| (place % 251) as u8).collect())
        .unwrap();
    let mut rest =
        pair.import(export(&pair.sender, &Value::Tensor(sent.clone()), true, &mut Streams::new())).unwrap();
    rest.take_rows(7);
    let mut handle = export(&pair.receiver, &Value::Tensor(rest), true, &mut Streams::new());
    assert_eq!((&*segment(&mut handle).owner, pair.receiver.live(), pair.sender.live()), ("a", 0, 1));
    let _other = pair.import(pair.export(9)).unwrap();
    let (value, _) = third.import(handle, &mut Streams::new()).unwrap();
    assert_eq!(value.tensor().unwrap().data(), &sent.data()[7..]);
    drop(value);
    assert_eq!(pair.sender.live(), 1);
}

#[test]
fn a_lease_that_was_passed_on_ends_with_its_reader() {
    let pair = Pair::new();
    let held = Value::Tensor(pair.import(pair.export(1)).unwrap());
    export(&pair.receiver, &held, true, &mut Streams::new());
    pair.receiver.expire(Some("b"));
    assert_eq!(pair.sender.live(), 0);
    pair.export(2);
    assert_eq!(held.tensor().unwrap().data()[0], 1);
}

#[test]
fn a_tensor_whose_owner_is_lost_is_copied_when_it_is_passed_on() {
    let pair = Pair::new();
    let held = Value::Tensor(pair.import(pair.export(1)).unwrap());
    pair.receiver.expire(Some("a"));
    assert_eq!(segment(&mut export(&pair.receiver, &held, true, &mut Streams::new())).owner, "b");
}

#[test]
fn borrowed_bytes_are_copied_before_they_wait_to_be_streamed() {
    let (pair, value, mut streams) = (Pair::new(), tensor(vec![1; 1 << 20]), Streams::new());
    let (hints, to) = (
        Hints { is_borrowed: true, ..Hints::default() },
        Recipient { id: &"b".into(), shares_memory: false },
    );
    pair.sender.export("x", &value, hints, to, &mut streams);
    assert_ne!(streams.values().next().unwrap().as_ptr(), value.tensor().unwrap().data().as_ptr());
}
